"""Exact integration of a piecewise-affine field, and its gradient, compiled by numba.

**Inside a simplex** the field is Ax + b, and the weights w of a point follow a linear equation
too. By Cayley-Hamilton, with χ the characteristic polynomial of A, the solution folds to

    w(t) = w + p(t) w' + q(t) w'' + r(t) w''',   p + qz + rz² = (exp(tz) − 1) / z  mod χ(z),

where r is zero in two dimensions, and q too in one.

**At a wall** the path hops to the next simplex. Each step ends where a parabola that bounds a
weight from below reaches zero. So no crossing is missed, not even of a wall that the path would
cross back, and the steps close in on a crossing cubically.

**A path that stays** in its first simplex, as most do in a mild field, takes no steps: one bound
proves that it stays, and one matrix moves it.

**A piece** is a stretch of one path in one simplex. ``trace`` writes the pieces on a tape, and
``backpropagate`` reads the tape backwards.

Each step is one long chain of dependent arithmetic. Paths therefore advance in waves, a short loop
for each stage of the step, which lets the processor work on several paths at once. The
entry points take ``ndim`` and ``terms`` as the lengths of tuples, so each is compiled with them as
constants.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from flowkit.spatial.cpab.limits import KERNEL_STEPS
from flowkit.spatial.cpab.mesh import Mesh
from flowkit.spatial.cpab.simd import Vector, if_less, load, sqrt, store, vector

Array = np.ndarray
Record = Any

WAVE = 64
# A piece lasts at most 1 / radius, so the first term left out is below 1 / (terms + 1)!.
TERMS = {np.dtype("f4"): 12, np.dtype("f8"): 18}
_FACTORS = np.array([1 / math.factorial(k + 1) for k in range(18)])

# One row's field on one simplex.
FIELD = np.dtype(
    [
        ("generator", "f8", (4, 4)),  # w' = w @ generator
        ("linear", "f8", (3, 4)),  # A
        ("cubic", "f8", 3),  # χ(z) = z³ − c₀z² + c₁z − c₂ in 3-D, so c₀ is the trace
        ("radius", "f8"),  # c₀/ρ, c₁/ρ² and c₂/ρ³ sum to at most 1 in magnitude
        ("longest", "f8"),  # 1 / radius
        ("margin", "f8", 4),  # a path stays inside for the whole time if w + w' is above this
        ("shifts", "f8", (4, 4)),  # and then moves by w @ shifts; NaN until one does
    ]
)
PIECE = np.dtype(
    [
        ("start", "f8", 4),  # the weights
        ("duration", "f8"),
        ("simplex", "u4"),
        ("point", "u2"),  # counted from the first point on the tape
        ("wall", "i2"),  # the one that the path left by, or −1
    ]
)
PATH = np.dtype(
    [
        ("jet", "f8", (4, 4)),  # w, w', w'' and w'''
        ("piece_left", "f8"),  # the time until the piece must end
        ("time_left", "f8"),
        ("logdet", "f8"),
        ("simplex", "u4"),
        ("piece", "u4"),
    ]
)
# What the backward pass works out about a piece.
NOTE = np.dtype(
    [
        ("jet", "f8", (4, 4)),
        ("pulled", "f8", (3, 4)),  # g, gA and gA², for the gradient g in the piece's end
    ]
)
# The series of a wave, with a column for each path, so that one vector holds four paths.
SERIES = np.dtype(
    [
        ("time", "f8", WAVE),
        ("cubic", "f8", (3, WAVE)),
        ("remainder", "f8", (3, WAVE)),  # p, q and r
        ("quotient", "f8", (3, WAVE)),  # ((exp(tz) − 1) / z div χ) mod χ
    ]
)
TAPE_FULL, TOO_STRONG = -1, -2

# Nothing here allocates, so numba's reference counts would only cost time.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
_INTERNAL: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_inline = numba.njit(forceinline=True, **_INTERNAL, **_OPTIONS)
_function = numba.njit(**_INTERNAL, **_OPTIONS)


def _entry_point(function: Callable) -> Callable:
    """Numba's cache notices changes to this file alone: clear it after editing an import."""
    try:
        return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the package nor the user's cache folder can be written.
        return numba.njit(nogil=True, **_OPTIONS)(function)


@_inline
def _all(x: float) -> Vector:
    return vector(x, x, x, x)


@_inline
def _min(a: Vector, b: Vector) -> Vector:
    """The smaller of each pair of lanes, and b where a is NaN."""
    return if_less(a, b, a, b)


@_inline
def _max(a: Vector, b: Vector) -> Vector:
    return if_less(b, a, a, b)


@_inline
def _least(v: Vector) -> float:
    v = _min(v, vector(v[2], v[3], v[0], v[1]))
    return v[0] if v[0] < v[1] else v[1]


@_inline
def _times(v: Vector, m: Array, rows: int) -> Vector:
    """v[:rows] @ m[:rows]. Either a vector or an array will do for v."""
    total = v[0] * load(m[0])
    if rows > 1:
        total = total + v[1] * load(m[1])
    if rows > 2:
        total = total + v[2] * load(m[2])
    return total + v[3] * load(m[3]) if rows > 3 else total


@_inline
def _shifted(a: tuple, c: tuple, constant: Vector, ndim: int) -> tuple:
    """(z a(z) + constant) mod χ, for the coefficients of a and χ."""
    if ndim == 1:
        return constant + c[0] * a[0], a[1], a[2]
    if ndim == 2:
        return constant - c[1] * a[1], a[0] + c[0] * a[1], a[2]
    return constant + c[2] * a[2], a[0] - c[1] * a[2], a[1] + c[0] * a[2]


@_inline
def _sum_series(series: Record, count: int, ndim: int, terms: int, quotient: bool) -> None:
    """Horner's scheme on polynomials mod χ, in the variable tz, four paths at a time."""
    for i in range(0, count, 4):
        t, cubic, zero = load(series.time[i:]), series.cubic[:, i:], _all(0.0)
        c = t * load(cubic[0]), t * t * load(cubic[1]), t * t * t * load(cubic[2])
        r = q = zero, zero, zero
        for k in range(terms - 1, -1, -1):
            q = _shifted(q, c, r[ndim - 1], ndim)
            r = _shifted(r, c, _all(_FACTORS[k]), ndim)
        power, extra = t, t if ndim == 1 else t * t if ndim == 2 else t * t * t
        for k in range(ndim):
            store(series.remainder[k, i:], r[k] * power)
            if quotient:
                store(series.quotient[k, i:], q[k] * power * extra)
            power = power * t


@_inline
def _order_series(series: Record, i: int, field: Record, time: float, ndim: int) -> None:
    series.time[i] = time
    for k in range(ndim):
        series.cubic[k, i] = field.cubic[k]


@_inline
def _read(row: Array, ndim: int) -> Vector:
    """One to three coordinates, padded with zeros."""
    y = np.float64(row[1]) if ndim > 1 else 0.0
    z = np.float64(row[2]) if ndim > 2 else 0.0
    return vector(np.float64(row[0]), y, z, 0.0)


@_inline
def _write(row: Array, v: Vector, ndim: int) -> None:
    for axis in range(ndim):
        row[axis] = v[axis]


@_inline
def _slope(to_weights: Array, vertex: int) -> Vector:
    """The gradient in space of one weight."""
    return vector(to_weights[0, vertex], to_weights[1, vertex], to_weights[2, vertex], 0.0)


@_inline
def _position(w: Vector, to_point: Array, ndim: int) -> Vector:
    return load(to_point[0]) + _times(vector(w[1], w[2], w[3], 0.0), to_point[1:], ndim)


@_inline
def _place(x: float, cells: int) -> tuple[int, float]:
    """The box along one axis, and the position in it. The border counts as inside."""
    scaled = (x + 1.0) * (0.5 * cells)
    if not abs(x) <= 1.0:
        return (0 if x < 0 else cells + 1), 0.0
    cell = min(int(scaled), cells - 1)
    return cell + 1, scaled - cell


@_inline
def _locate(x: Vector, cells: Array, lookup: Array, ndim: int) -> int:
    i, u = _place(x[0], cells[0])
    if ndim == 1:
        return lookup[i, 0]
    j, v = _place(x[1], cells[1])
    if ndim == 2:
        return lookup[i + (cells[0] + 2) * j, (u > v) + 2 * (u + v > 1.0)]
    k, w = _place(x[2], cells[2])
    box = i + (cells[0] + 2) * (j + (cells[1] + 2) * k)
    return lookup[box, (u > v) + 2 * (v > w) + 4 * (u > w)]


@_function
def _prepare(
    field: Record, velocities: Array, vertex_ids: Array, to_weights: Array, bounded: bool
) -> None:
    """Fill in a FIELD from the velocities at the vertices."""
    ax = ay = az = zero = _all(0.0)
    for k in range(4):
        v, slope = load(velocities[vertex_ids[k]]), _slope(to_weights, k)
        store(field.generator[k], _times(v, to_weights, 3))
        ax, ay, az = ax + v[0] * slope, ay + v[1] * slope, az + v[2] * slope
    store(field.linear[0], ax)
    store(field.linear[1], ay)
    store(field.linear[2], az)

    minors = ay * vector(az[1], az[2], az[0], 0.0) - az * vector(ay[1], ay[2], ay[0], 0.0)
    c0 = ax[0] + ay[1] + az[2]
    c1 = minors[1] + ax[0] * (ay[1] + az[2]) - ax[1] * ay[0] - ax[2] * az[0]
    c2 = ax[0] * minors[1] + ax[1] * minors[2] + ax[2] * minors[0]
    field.cubic[0], field.cubic[1], field.cubic[2] = c0, c1, c2
    field.radius = 0.5 * abs(c0) + math.sqrt(0.25 * c0 * c0 + abs(c1))
    if c2 != 0:
        field.radius += abs(c2) ** (1 / 3)
    field.longest = 1.0 / field.radius

    # Inside, w'' is a mixture of its values at the vertices, so their least bounds it.
    bend = zero
    for k in range(4):
        bend = _min(bend, _times(field.generator[k], field.generator, 4))
    store(field.margin, -0.5 * bend if bounded and field.radius <= 1 else _all(math.inf))
    field.shifts[0, 0] = math.nan


@_function
def _prepare_shifts(field: Record, velocities: Array, vertex_ids: Array) -> None:
    """Move each vertex for unit time, as if the simplex's field held everywhere."""
    c, zero = field.cubic, _all(0.0)
    r = zero, zero, zero
    for k in range(len(_FACTORS) - 1, -1, -1):
        r = _shifted(r, (c[0], c[1], c[2]), _all(_FACTORS[k]), 3)
    for k in range(4):
        rate, v = load(field.generator[k]), load(velocities[vertex_ids[k]])
        later = r[1] * rate + r[2] * _times(rate, field.generator, 4)
        shift = r[0] * v
        for j in range(4):
            shift = shift + later[j] * load(velocities[vertex_ids[j]])
        store(field.shifts[k], shift)


@_inline
def _field(
    mesh: Mesh, velocities: Array, fields: Array, stamps: Array, row: int, simplex: int
) -> Record:
    """A row's FIELD on a simplex, prepared when the first path comes to it."""
    if stamps[simplex] != row:
        stamps[simplex] = row
        ids, to_weights = mesh.vertex_ids[simplex], mesh.to_weights[simplex]
        _prepare(fields[simplex], velocities, ids, to_weights, mesh.bounded[simplex])
    return fields[simplex]


@_inline
def _differentiate(jet: Array, w: Array, field: Record, ndim: int) -> None:
    """Fill in w', w'' and w'''. Past the first ``ndim``, χ gives them from the lower ones."""
    c, w1 = field.cubic, _times(w, field.generator, ndim + 1)
    w2 = c[0] * w1 if ndim == 1 else _times(w1, field.generator, ndim + 1)
    store(jet[1], w1)
    store(jet[2], w2)
    store(jet[3], c[0] * w2 - c[1] * w1 if ndim < 3 else _times(w2, field.generator, 4))


@_inline
def _safe_step(jet: Array, radius: float, limit: float, slack: float) -> float:
    """A time, at most ``limit``, within which no weight falls below −slack."""
    zero = _all(0.0)
    room = _max(load(jet[0]) + slack, _all(0.5 * slack))
    w1, w2, w3 = load(jet[1]), load(jet[2]), load(jet[3])
    # The bound is tighter over a shorter horizon: twice the time to the wall at the present speed.
    horizon = _min(2.0 * room / _max(zero - w1, zero), _all(limit))
    # The cubic bounds every later derivative, and 0.31 > 3! (1/4! + 1/5! + ...) sums their terms.
    later = _max(abs(w3), radius * _max(abs(w2), radius * abs(w1)))
    jerk = _min(w3, zero) - (0.31 * radius) * horizon * later
    bend = w2 + (1 / 3) * horizon * jerk
    # The first positive root of room + w1 t + bend t²/2, in the form that does not cancel. It is
    # NaN or infinite if there is none.
    q = abs(w1) + sqrt(w1 * w1 - 2.0 * room * bend)
    root = if_less(zero, w1, q, 2.0 * room) / if_less(zero, w1, _max(zero - bend, zero), q)
    return _least(_min(root, horizon))


@_inline
def _trace_wave(
    mesh: Mesh,
    velocities: Array,
    points: Array,
    moved: Array,
    logdet: Array,
    slack: float,
    fields: Array,
    stamps: Array,
    row: int,
    paths: Array,
    series: Record,
    tape: Array,
    length: int,
    offset: int,
    ndim: int,
    terms: int,
) -> int:
    """Follow a few points of one row together. Return the tape's new length, or a failure."""
    if length + len(points) > len(tape):
        return TAPE_FULL
    active = 0
    for i in range(len(points)):
        x = _read(points[i], ndim)
        simplex = _locate(x, mesh.cells, mesh.lookup, ndim)
        to_weights = mesh.to_weights[simplex]
        w = _max(_times(x, to_weights, ndim) + load(to_weights[3]), _all(0.0))
        field = _field(mesh, velocities, fields, stamps, row, simplex)
        _begin_piece(paths[active], tape, length, offset + i, simplex, w, 1.0)
        if _least(w + _times(w, field.generator, ndim + 1) - load(field.margin)) >= 0:
            if math.isnan(field.shifts[0, 0]):
                _prepare_shifts(field, velocities, mesh.vertex_ids[simplex])
            end, bounds = x + _times(w, field.shifts, ndim + 1), load(mesh.bounds)
            _write(moved[i], _max(0.0 - bounds, _min(bounds, end)), ndim)
            tape[length].duration, logdet[i] = 1.0, field.cubic[0]
        else:
            # Carrying this rounding error along leaves a point that does not move exactly in place.
            _write(moved[i], x - _position(w, mesh.to_point[simplex], ndim), ndim)
            paths[active].logdet = 0.0
            active += 1
        length += 1

    for _ in range(KERNEL_STEPS):
        # One step of every path: the derivatives, the step's length, and the step itself.
        for i in range(active):
            path = paths[i]
            field = _field(mesh, velocities, fields, stamps, row, path.simplex)
            path.piece_left = min(path.piece_left, field.longest)
            _differentiate(path.jet, path.jet[0], field, ndim)

        for i in range(active):
            path = paths[i]
            field = fields[path.simplex]
            step = _safe_step(path.jet, field.radius, path.piece_left, slack)
            _order_series(series, i, field, step, ndim)

        _sum_series(series, active, ndim, terms, False)

        for i in range(active):
            jet = paths[i].jet
            store(jet[0], load(jet[0]) + _times(series.remainder[:, i], jet[1:], ndim))

        # Then each path goes on with its piece, ends, or begins another piece.
        if length + active > len(tape):
            return TAPE_FULL
        for i in range(active - 1, -1, -1):
            path = paths[i]
            piece, simplex, w = tape[path.piece], path.simplex, load(path.jet[0])
            piece.duration += series.time[i]
            path.piece_left -= series.time[i]
            path.time_left -= series.time[i]
            lowest = _least(w)
            crossed = lowest < -0.5 * slack
            if path.piece_left > 0 and not crossed:
                continue
            path.logdet += piece.duration * fields[simplex].cubic[0]
            if not path.time_left > 0:
                point = piece.point - offset
                end = _read(moved[point], ndim) + _position(w, mesh.to_point[simplex], ndim)
                # Rounding must not take a point over a fixed border: it could never come back.
                bounds = _max(load(mesh.bounds), abs(_read(points[point], ndim)))
                _write(moved[point], _max(0.0 - bounds, _min(bounds, end)), ndim)
                logdet[point] = path.logdet
                active -= 1
                paths[i] = paths[active]
                continue
            if crossed:
                wall = max(1 * (w[1] == lowest), 2 * (w[2] == lowest), 3 * (w[3] == lowest))
                piece.wall = wall
                w = _times(path.jet[0], mesh.hops[mesh.hop_ids[simplex, wall]], ndim + 1)
                simplex = mesh.neighbours[simplex, wall]
            _begin_piece(path, tape, length, piece.point, simplex, w, path.time_left)
            length += 1
        if active == 0:
            return length
    return TOO_STRONG


@_inline
def _begin_piece(
    path: Record, tape: Array, index: int, point: int, simplex: int, w: Vector, time_left: float
) -> None:
    piece = tape[index]
    store(piece.start, w)
    piece.duration, piece.simplex, piece.point, piece.wall = 0.0, simplex, point, -1
    store(path.jet[0], w)
    path.piece_left = path.time_left = time_left
    path.simplex, path.piece = simplex, index


@_entry_point
def trace(
    mesh: Mesh,
    velocities: Array,
    points: Array,
    moved: Array,
    logdet: Array,
    start: int,
    stop: int,
    slack: float,
    fields: Array,
    stamps: Array,
    paths: Array,
    series: Array,
    tape: Array,
    axes: tuple,
    terms: tuple,
) -> tuple[int, int]:
    """Fill in ``moved`` and ``logdet`` from ``start``, until ``stop`` or until the tape is full.

    Args:
        mesh: The tessellation.
        velocities: ``(B, V + 1, 4)``, padded with zeros.
        points: ``(1 or B, N, ndim)``.
        moved: ``(B, N, ndim)``.
        logdet: ``(B, N)``.
        start: The first point, counted through all the rows.
        stop: One past the last point.
        slack: See ``limits.SLACK``.
        fields: Room for a FIELD for each simplex, filled in when a path first comes to it.
        stamps: The row that each of the fields belongs to, or −1.
        paths: Room for a PATH for each point of a wave.
        series: Room for one SERIES.
        tape: Room for PIECEs.
        axes: Any tuple of length ndim.
        terms: Any tuple as long as the series.

    Returns:
        The point that it stopped at and the number of pieces, or ``TOO_STRONG`` in its place.
    """
    length: Any = np.int64(0)  # With a literal, numba would compile the wave twice.
    count, at = points.shape[1], start
    while at < stop:
        row, first = divmod(at, count)
        last = first + min(len(paths), count - first, stop - at)
        result = _trace_wave(
            mesh,
            velocities[row],
            points[row % len(points), first:last],
            moved[row, first:last],
            logdet[row, first:last],
            slack,
            fields,
            stamps,
            row,
            paths,
            series[0],
            tape,
            length,
            at - start,
            len(axes),
            len(terms),
        )
        if result < 0:
            return at, (length if result == TAPE_FULL else TOO_STRONG)
        at, length = at + last - first, result
    return at, length


@_inline
def _through_logdet(
    mesh: Mesh,
    fields: Array,
    piece: Record,
    change: Vector,
    weight: float,
    slack: float,
    out: Array,
) -> Vector:
    """Add the gradient of a piece's share of log|det J| to ``out``, and return that in its end."""
    simplex, field = piece.simplex, fields[piece.simplex]
    for k in range(4):
        total, slope = out[mesh.vertex_ids[simplex, k]], _slope(mesh.to_weights[simplex], k)
        store(total, load(total) + weight * piece.duration * slope)
    if piece.wall < 0:
        return _all(0.0)
    # The trace jumps at the wall, so the time of the crossing matters. Where a path grazes the
    # wall that time has no derivative, and the term is left out.
    w1 = _times(piece.start, field.generator, 4) + _times(change, field.generator, 4)
    if not w1[piece.wall] < math.sqrt(slack) * _least(0.0 - abs(w1)):
        return _all(0.0)
    jump = fields[mesh.neighbours[simplex, piece.wall]].cubic[0] - field.cubic[0]
    return weight * jump / w1[piece.wall] * _slope(mesh.to_weights[simplex], piece.wall)


@_inline
def _to_start(field: Record, note: Record, remainder: Array, g: Vector, ndim: int) -> Vector:
    """Take a gradient in position from the end of a piece to its start."""
    pulled = g
    for k in range(ndim):
        store(note.pulled[k], pulled)
        pulled = _times(pulled, field.linear, ndim)
        g = g + remainder[k] * pulled
    # A fixed point on the border can repel so hard that g overflows, and its weights of exactly
    # zero would then give NaN where the gradient is zero.
    return _max(_all(-1e200), _min(_all(1e200), g))


@_inline
def _to_vertices(
    field: Record, note: Record, series: Record, i: int, vertex_ids: Array, out: Array, ndim: int
) -> None:
    """Add the gradient of a piece's end in the velocities at the vertices to ``out``.

    The piece moves a point by f(A)v, and f = R + Qχ as polynomials. Since χ(A) = 0, the derivative
    of f(A) in A is that of R, plus Q(A) times that of χ.
    """
    g, jet, remainder = load(note.pulled[0]), note.jet, series.remainder[:, i]
    by0 = _times(remainder, note.pulled, ndim)
    by1 = by2 = by3 = top = _times(series.quotient[:, i], note.pulled, ndim)
    if ndim == 2:
        by1 = remainder[1] * g - field.cubic[0] * top + _times(top, field.linear, 2)
    if ndim == 3:
        by2 = remainder[2] * g - field.cubic[0] * top + _times(top, field.linear, 3)
        by1 = remainder[1] * g + field.cubic[1] * top + _times(by2, field.linear, 3)
    for k in range(ndim + 1):
        total, share = out[vertex_ids[k]], jet[0, k] * by0 + jet[1, k] * by1
        if ndim > 1:
            share = share + jet[2, k] * by2
        if ndim > 2:
            share = share + jet[3, k] * by3
        store(total, load(total) + share)


@_entry_point
def backpropagate(
    mesh: Mesh,
    velocities: Array,
    tape: Array,
    first: int,
    count: int,
    slack: float,
    fields: Array,
    stamps: Array,
    notes: Array,
    series: Array,
    running: Array,
    grad_moved: Array,
    grad_logdet: Array,
    grad_points: Array,
    grad_velocities: Array,
    axes: tuple,
    terms: tuple,
) -> None:
    """Carry gradients from the ends of the paths on a tape back to their starts.

    Args:
        mesh: The tessellation.
        velocities: As in ``trace``.
        tape: What ``trace`` wrote.
        first: The tape's first point, counted through all the rows.
        count: The number of points in a row.
        slack: As in ``trace``.
        fields: As in ``trace``.
        stamps: As in ``trace``.
        notes: Room for a NOTE for each piece of a wave.
        series: As in ``trace``.
        running: ``(points, 4)``, room for the gradient in each path's position.
        grad_moved: ``(points, ndim)``, for the points on the tape.
        grad_logdet: ``(points,)``.
        grad_points: ``(points, ndim)``, filled in.
        grad_velocities: ``(rows, V + 1, 4)``, from the row of the first point; added to.
        axes: As in ``trace``.
        terms: As in ``trace``.
    """
    ndim, sums = len(axes), series[0]
    for i in range(len(running)):
        store(running[i], _read(grad_moved[i], ndim))
    # The tape is read in waves too, each within one row.
    stop = len(tape)
    while stop > 0:
        row, start = (first + tape[stop - 1].point) // count, max(stop - len(notes), 0)
        while first + tape[start].point < row * count:
            start += 1
        wave, out, stop = tape[start:stop], grad_velocities[row - first // count], start

        for i in range(len(wave)):
            piece, note = wave[i], notes[i]
            field = _field(mesh, velocities[row], fields, stamps, row, piece.simplex)
            store(note.jet[0], load(piece.start))
            _differentiate(note.jet, piece.start, field, ndim)
            _order_series(sums, i, field, piece.duration, ndim)

        _sum_series(sums, len(wave), ndim, len(terms), True)

        for i in range(len(wave) - 1, -1, -1):
            piece, note, remainder = wave[i], notes[i], sums.remainder[:, i]
            g, weight = load(running[piece.point]), np.float64(grad_logdet[piece.point])
            if weight != 0:
                change = _times(remainder, note.jet[1:], ndim)
                g = g + _through_logdet(mesh, fields, piece, change, weight, slack, out)
            store(running[piece.point], _to_start(fields[piece.simplex], note, remainder, g, ndim))

        for i in range(len(wave)):
            simplex = wave[i].simplex
            _to_vertices(fields[simplex], notes[i], sums, i, mesh.vertex_ids[simplex], out, ndim)
    for i in range(len(running)):
        _write(grad_points[i], load(running[i]), ndim)
