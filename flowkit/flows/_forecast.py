"""A flow made for forecasting."""

from torch import Tensor

from flowkit.flows._base import State
from flowkit.flows._checks import check_sizes
from flowkit.flows._compose import Chain
from flowkit.flows._flow import SequenceFlow
from flowkit.flows._innovations import Innovations
from flowkit.flows._stored import complete_forecast
from flowkit.flows._support import Support, Supports


class ForecastFlow(SequenceFlow):
    r"""A :class:`SequenceFlow` for measured series ``(B, T, D)``, in any units and with gaps.

    .. math:: u_t = g(x_t) - r(c_t), \qquad
              e_t = \frac{u_t - u_{t-1} - m_t}{\sigma_t}, \qquad
              y_t = W \sinh(\delta \operatorname{arsinh} e_t)

    :math:`g` maps the support to the line. A linear filter and a small network give :math:`m_t` and
    :math:`\sigma_t` from differences, running levels and scales, and seasonal lags. :math:`\delta`
    sets each feature's tails, and :math:`W` their correlations. It is built as a random walk.
    Train it with :func:`fit`, or call :meth:`initialize` before a loop of your own.

    ``observed`` holds booleans shaped like ``x``, and what ``x`` holds where they are False, NaN
    included, reaches no value and no gradient. A frame's missing entries are marginalised exactly,
    at a cost of :math:`D^3` a frame. Later frames see a guess in their place, and a wider scale. So
    :meth:`log_prob` is a normalised density of the observed values, but not the exact marginal of
    the density of complete series.

    Args:
        features: ``D``.
        context_features: C, for covariates in any units that are known in the future too.
        period: The frames in a season, such as 24 for the days of hourly data. The flow looks back
            48 frames, or 28 periods if that is more.
        support: ``"real"``, ``"positive"``, ``"nonnegative"`` (with a point mass at 0),
            ``"counts"`` or ``(low, high)``, or a list with one for each feature. For None,
            :meth:`initialize` chooses among counts, non-negative and real. A point mass adds its
            log-probability to :meth:`log_prob`, and a value outside the support makes it -inf.
        hidden_features: The width of the networks.

    Example:
        >>> import torch
        >>> flow, past = ForecastFlow(3, period=24), 1e6 * torch.randn(8, 100, 3).cumsum(1)
        >>> past[0, 50:60] = torch.nan
        >>> flow.initialize(past, observed=past.isfinite())
        >>> _, state = flow.frame_log_prob(past, observed=past.isfinite())
        >>> flow.sample(5, state=state, num_samples=100).shape
        torch.Size([100, 8, 5, 3])
    """

    _takes_gaps = True

    def __init__(
        self,
        features: int,
        context_features: int = 0,
        *,
        period: int | None = None,
        support: Supports = None,
        hidden_features: int = 32,
    ) -> None:
        check_sizes(1, features=features, hidden_features=hidden_features)
        check_sizes(0, context_features=context_features)
        if period is not None:
            check_sizes(2, period=period)
        bounds = Support(features, support)
        innovations = Innovations(features, context_features, period, hidden_features, bounds)
        super().__init__(Chain([innovations]), features)
        self.context_features, self.period = context_features, period
        self._reach = innovations.past.window
        self.transform.register_load_state_dict_pre_hook(complete_forecast)

    @property
    def support(self) -> Supports:
        """What was given, chosen or loaded: one for all the features, or a list if they differ."""
        names = self.transform.transforms[0].support.names
        return names[0] if all(name == names[0] for name in names) else list(names)

    def _recall(self, x: Tensor, context: Tensor | None, observed: Tensor) -> State:
        """Nearly the state after ``x``, at a small part of the cost of scoring it."""
        return (self.transform.transforms[0].recall(*self._prepare(x, context, None, observed)),)
