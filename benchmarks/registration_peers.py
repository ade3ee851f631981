"""The rivals of ``register``. Each gives the flow from the fixed image to the moving one."""

import tempfile

import numpy as np
from scipy import ndimage


def unmoved(moving: np.ndarray, fixed: np.ndarray) -> np.ndarray:
    return np.zeros((fixed.ndim, *fixed.shape))


def tv_l1(moving: np.ndarray, fixed: np.ndarray, blur: float = 0, **options) -> np.ndarray:
    from skimage.registration import optical_flow_tvl1

    fixed, moving = (ndimage.gaussian_filter(x, blur) for x in (fixed, moving))
    return optical_flow_tvl1(fixed, moving, **options)


def b_spline(
    moving: np.ndarray,
    fixed: np.ndarray,
    metric: str = "MeanSquares",
    cell: float = 32,
    iterations: int = 25,
    samples: int = 8000,
    blur: float = 0.7,
) -> np.ndarray:
    """An affine map, then cubic B-splines on three meshes, the last with cells of this side."""
    import SimpleITK as sitk

    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    target, source = sitk.GetImageFromArray(fixed), sitk.GetImageFromArray(moving)

    def stage(shrinks: list[int]) -> sitk.ImageRegistrationMethod:
        method = sitk.ImageRegistrationMethod()
        getattr(method, f"SetMetricAs{metric}")()
        method.SetInterpolator(sitk.sitkLinear)
        method.SetShrinkFactorsPerLevel(shrinks)
        method.SetSmoothingSigmasPerLevel([blur * shrink for shrink in shrinks])
        method.SetMetricSamplingStrategy(method.REGULAR)
        shares = [min(1, samples * shrink**fixed.ndim / fixed.size) for shrink in shrinks]
        method.SetMetricSamplingPercentagePerLevel(shares, seed=1)
        return method

    affine = sitk.AffineTransform(fixed.ndim)
    affine.SetCenter([(n - 1) / 2 for n in target.GetSize()])
    method = stage([8, 4] if fixed.ndim == 2 else [4, 2])
    method.SetOptimizerAsRegularStepGradientDescent(1, 1e-3, 100, gradientMagnitudeTolerance=1e-10)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetInitialTransform(affine)
    method.Execute(target, source)

    cells = [max(1, round(n / cell / 4)) for n in target.GetSize()]
    spline = sitk.BSplineTransformInitializer(target, cells)
    method = stage([4, 2, 1])
    method.SetOptimizerAsLBFGS2(solutionAccuracy=1e-9, numberOfIterations=iterations)
    method.SetMovingInitialTransform(affine)
    method.SetInitialTransformAsBSpline(spline, scaleFactors=[1, 2, 4])
    method.Execute(target, source)

    both = sitk.CompositeTransform([affine, spline])
    field = sitk.TransformToDisplacementField(both, sitk.sitkVectorFloat64, target.GetSize())
    return np.moveaxis(sitk.GetArrayFromImage(field), -1, 0)[::-1]


def elastix(
    moving: np.ndarray,
    fixed: np.ndarray,
    metric: str = "AdvancedNormalizedCorrelation",
    cell: float = 16,
    bending: float = 0,
    iterations: int = 256,
) -> np.ndarray:
    """SimpleITK's other B-spline: elastix's own affine and B-spline recipes, on four levels."""
    import SimpleITK as sitk

    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    target, source = sitk.GetImageFromArray(fixed), sitk.GetImageFromArray(moving)
    affine, spline = sitk.GetDefaultParameterMap("affine"), sitk.GetDefaultParameterMap("bspline")
    for recipe in affine, spline:
        recipe["Metric"] = [metric, *recipe["Metric"][1:]]
        recipe["WriteResultImage"] = ["false"]
    affine["NumberOfResolutions"], affine["MaximumNumberOfIterations"] = ["2"], ["100"]
    affine["ImagePyramidSchedule"] = ["4"] * fixed.ndim + ["2"] * fixed.ndim
    spline["FinalGridSpacingInPhysicalUnits"] = [str(cell)]
    spline["GridSpacingSchedule"] = ["4", "2.8", "1.7", "1"]
    spline["MaximumNumberOfIterations"] = [str(iterations)]
    spline["Metric1Weight"] = [str(bending)]
    if not bending:
        spline["Metric"], spline["Registration"] = [metric], ["MultiResolutionRegistration"]
    with tempfile.TemporaryDirectory() as folder:
        method, transformix = sitk.ElastixImageFilter(), sitk.TransformixImageFilter()
        for part in method, transformix:
            part.LogToConsoleOff()
            part.SetOutputDirectory(folder)
            part.SetMovingImage(source)
        method.SetFixedImage(target)
        method.SetParameterMap([affine, spline])
        method.Execute()
        transformix.SetTransformParameterMap(method.GetTransformParameterMap())
        transformix.ComputeDeformationFieldOn()
        transformix.Execute()
        field = transformix.GetDeformationField()
    return np.moveaxis(sitk.GetArrayFromImage(field), -1, 0)[::-1]
