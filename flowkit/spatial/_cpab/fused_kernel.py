"""The integrator in Triton: one lane for each point, from its start to its end in one launch.

It takes the same steps as ``kernel``, which explains them, in the tensors' own precision. A vector
is a tuple with a value for each lane, and a matrix is a tuple of rows, so all stay in registers.
Triton 3.6 tells a function's instances apart by how many values they take, whatever their nesting.
So there is no product of two matrices, in which 2×3 by 3×2 would be mistaken for 3×2 by 2×3.

The forward pass stores nothing. Walking back from a path's end would lose the path wherever the
field squeezes, so the backward pass traces it again from its start, onto a ring that keeps its last
few pieces. A longer path is traced once more for each ringful.

``mesh`` is four tables: for each simplex, ``to_weights`` and ``to_point``; for each simplex,
``vertex_ids``, ``neighbours`` and ``hop_ids``; ``hops``; and the number of free vertices and
``cells``, padded to four numbers, with ``lookup`` after them.
"""

# Triton reads annotations as code, so only its constants have them, and it joins tuples with +.
# mypy: ignore-errors
# ruff: noqa: RUF005, SIM108

import math

import triton
import triton.language as tl

from flowkit.spatial._cpab import limits

_FACTORS = tl.constexpr(tuple(1 / math.factorial(k + 1) for k in range(18)))
_MAX_COORDINATE = tl.constexpr(limits.MAX_COORDINATE)


@triton.jit
def _gather(pointer, rows: tl.constexpr, columns: tl.constexpr):
    """The corner of a 4×4 matrix."""
    matrix = ()
    for i in tl.static_range(rows):
        row = ()
        for j in tl.static_range(columns):
            row += (tl.load(pointer + (4 * i + j)),)
        matrix += (row,)
    return matrix


@triton.jit
def _times(vector, matrix):
    row = ()
    for j in tl.static_range(len(matrix[0])):
        total = vector[0] * matrix[0][j]
        for k in tl.static_range(1, len(matrix)):
            total += vector[k] * matrix[k][j]
        row += (total,)
    return row


@triton.jit
def _transposed(a):
    matrix = ()
    for j in tl.static_range(len(a[0])):
        row = ()
        for i in tl.static_range(len(a)):
            row += (a[i][j],)
        matrix += (row,)
    return matrix


@triton.jit
def _plus(a, factor, b):
    total = ()
    for k in tl.static_range(len(a)):
        total += (a[k] + factor * b[k],)
    return total


@triton.jit
def _choose(condition, a, b):
    chosen = ()
    for k in tl.static_range(len(a)):
        chosen += (tl.where(condition, a[k], b[k]),)
    return chosen


@triton.jit
def _start(mesh, velocities, points, inside, NDIM: tl.constexpr):
    """A point, its simplex and weights, and its time: 1, 0 for a spare lane, NaN for bad input."""
    good = tl.abs(tl.load(velocities, inside, 0.0)) < math.inf
    x, inner, box, stride = (), (), 0, 1
    for axis in tl.static_range(NDIM):
        value, cells = tl.load(points + axis, inside, 0.0), tl.load(mesh[3] + 1 + axis)
        good &= tl.abs(value) <= _MAX_COORDINATE
        value = tl.where(good, value, 0.0)
        scaled = (tl.minimum(tl.maximum(value, -1.0), 1.0) + 1.0) * 0.5 * cells
        cell = tl.minimum(scaled.to(tl.int32), cells - 1)
        box += stride * tl.where(value > 1.0, cells + 1, tl.where(value < -1.0, 0, cell + 1))
        stride *= cells + 2
        x += (value,)
        inner += (scaled - cell,)
    if NDIM > 1:
        box = box * 2**NDIM + (inner[0] > inner[1]).to(tl.int32)
    if NDIM == 2:
        box += 2 * (inner[0] + inner[1] > 1.0).to(tl.int32)
    if NDIM == 3:
        box += 2 * (inner[1] > inner[2]).to(tl.int32) + 4 * (inner[0] > inner[2]).to(tl.int32)
    simplex = tl.load(mesh[3] + 4 + box)
    table, w = mesh[0] + 32 * simplex, ()
    linear = _times(x, _gather(table, NDIM, NDIM + 1))
    for k in tl.static_range(NDIM + 1):
        w += (tl.maximum(linear[k] + tl.load(table + (12 + k)), 0.0),)
    return x, simplex, w, tl.where(good, inside.to(x[0].dtype), float("nan"))


@triton.jit
def _position(mesh, simplex, w):
    to_point = _gather(mesh[0] + 32 * simplex + 16, len(w), len(w) - 1)
    x = to_point[0]
    for k in tl.static_range(1, len(w)):
        x = _plus(x, w[k], to_point[k])
    return x


@triton.jit
def _field(mesh, velocities, simplex, w):
    """The weights' slopes, the transpose of A, χ, and the jet (w, w', w'', w''')."""
    at_vertices, vertices = (), tl.load(mesh[3])
    for k in tl.static_range(len(w)):
        vertex, v = tl.load(mesh[1] + 12 * simplex + k), ()
        for axis in tl.static_range(len(w) - 1):
            v += (tl.load(velocities + vertex * (len(w) - 1) + axis, vertex < vertices, 0.0),)
        at_vertices += (v,)
    slopes = _gather(mesh[0] + 32 * simplex, len(w) - 1, len(w))
    generator, a = (), ()
    for k in tl.static_range(len(w)):
        generator += (_times(at_vertices[k], slopes),)
    for axis in tl.static_range(len(slopes)):
        a += (_times(slopes[axis], at_vertices),)
    if len(a) == 1:
        cubic = (a[0][0],)
    elif len(a) == 2:
        cubic = (a[0][0] + a[1][1], a[0][0] * a[1][1] - a[0][1] * a[1][0])
    else:
        x = a[1][1] * a[2][2] - a[1][2] * a[2][1]
        y = a[1][2] * a[2][0] - a[1][0] * a[2][2]
        z = a[1][0] * a[2][1] - a[1][1] * a[2][0]
        minors = x + a[0][0] * (a[1][1] + a[2][2]) - a[0][1] * a[1][0] - a[0][2] * a[2][0]
        cubic = (a[0][0] + a[1][1] + a[2][2], minors, a[0][0] * x + a[0][1] * y + a[0][2] * z)
    jet = (w,)
    for k in tl.static_range(3):
        jet += (_times(jet[k], generator),)
    return slopes, a, cubic, jet


@triton.jit
def _radius(cubic):
    radius = tl.abs(cubic[0])
    if len(cubic) > 1:
        radius = 0.5 * radius + tl.sqrt(0.25 * radius * radius + tl.abs(cubic[1]))
    if len(cubic) > 2:
        radius += tl.exp2(tl.log2(tl.abs(cubic[2])) * (1 / 3))
    return radius


@triton.jit
def _series(cubic, t, TERMS: tl.constexpr, QUOTIENT: tl.constexpr):
    """(exp(tz) − 1) / z mod χ and, if it is asked for, its quotient mod χ."""
    # With z scaled by t, the highest power of z is ``folded`` into the lower ones.
    powers, folded, r = (t,), (), ()
    for k in tl.static_range(len(cubic)):
        folded = (cubic[k] * powers[k] * (1 - k % 2 * 2),) + folded
        powers += (powers[k] * t,)
        r += (tl.zeros_like(t),)
    q = r
    for term in tl.static_range(TERMS):
        top = r[len(r) - 1]
        next_r, next_q = (folded[0] * top + _FACTORS[TERMS - 1 - term],), ()
        for k in tl.static_range(1, len(r)):
            next_r += (r[k - 1] + folded[k] * top,)
        if QUOTIENT:
            for k in tl.static_range(len(q)):
                next_q += (((top,) + q)[k] + folded[k] * q[len(q) - 1],)
            q = next_q
        r = next_r
    remainder, quotient = (), ()
    for k in tl.static_range(len(r)):
        remainder += (r[k] * powers[k],)
        quotient += (q[k] * powers[k] * powers[len(r) - 1],)
    return remainder, quotient


@triton.jit
def _safe_step(jet, radius, limit, SLACK: tl.constexpr):
    step = limit
    for k in tl.static_range(len(jet[0])):
        room = jet[0][k] + SLACK
        room = tl.where(room > 0.5 * SLACK, room, tl.full((), 0.5 * SLACK, room.dtype))
        w1, w2, w3 = jet[1][k], jet[2][k], jet[3][k]
        horizon = tl.where(-w1 * limit > 2.0 * room, -2.0 * room / w1, limit)
        later = tl.maximum(tl.abs(w3), radius * tl.maximum(tl.abs(w2), radius * tl.abs(w1)))
        bend = w2 + horizon * (1 / 3) * (tl.minimum(w3, 0.0) - 0.31 * radius * horizon * later)
        q = tl.abs(w1) + tl.sqrt(w1 * w1 - 2.0 * room * bend)
        root = tl.where(w1 > 0, q, 2.0 * room) / tl.where(w1 > 0, -bend, q)
        step = tl.minimum(step, tl.where((root > 0) & (root < horizon), root, horizon))
    return step


@triton.jit
def _trace(
    mesh,
    velocities,
    simplex,
    w,
    time_left,
    ring,
    stop,
    SLACK: tl.constexpr,
    TERMS: tl.constexpr,
    STEPS: tl.constexpr,
    RING: tl.constexpr,
):
    """Follow paths until their time is up or, with a ring to write on, for ``stop`` pieces."""
    logdet, elapsed = tl.zeros_like(time_left), tl.zeros_like(time_left)
    pieces, going, steps = tl.zeros_like(simplex), (time_left > 0) & (stop > 0), 0
    turned = going
    while tl.max(going.to(tl.int32)) > 0:
        cubic, jet = _field(mesh, velocities, simplex, w)[2:]
        radius = _radius(cubic)
        piece_left = tl.maximum(1.0 / radius - elapsed, 0.0)
        step = _safe_step(jet, radius, tl.minimum(time_left, piece_left), SLACK)
        step = tl.where(going, step, 0.0)
        remainder, _ = _series(cubic, step, TERMS, False)
        change = _times(remainder, jet[1 : len(w)])
        w, steps = _choose(going, _plus(w, 1.0, change), w), steps + 1
        logdet, elapsed, time_left = logdet + step * cubic[0], elapsed + step, time_left - step
        too_strong = ~(radius < STEPS) | ((steps >= STEPS) & (time_left > 0))
        time_left = tl.where(going & too_strong, float("nan"), time_left)

        lowest, wall = w[0], tl.zeros_like(simplex)
        for k in tl.static_range(1, len(w)):
            wall, lowest = tl.where(w[k] < lowest, k, wall), tl.minimum(w[k], lowest)
        crossed = going & (time_left > 0) & (lowest < -0.5 * SLACK)
        if RING:
            slot = pieces % RING * ((len(w) + 1) * simplex.shape[0])
            for k in tl.static_range(len(w)):
                tl.store(ring[0] + slot + (k + 1) * simplex.shape[0], jet[0][k], going & turned)
            tl.store(ring[0] + slot, elapsed, going)
            code = 8 * simplex + tl.where(crossed, wall, 4)
            tl.store(ring[1] + pieces % RING * simplex.shape[0], code, going)

        links = mesh[1] + 12 * simplex + wall
        hop = _gather(mesh[2] + 16 * tl.load(links + 8), len(w), len(w))
        w = _choose(crossed, _times(w, hop), w)
        simplex = tl.where(crossed, tl.load(links + 4), simplex)
        turned = going & (crossed | (step >= piece_left) | (time_left <= 0))
        pieces, elapsed = pieces + turned.to(tl.int32), tl.where(turned, 0.0, elapsed)
        going = (time_left > 0) & (pieces < stop)
    return simplex, w, logdet, time_left, pieces


@triton.jit(do_not_specialize=["width", "count", "total", "row_stride"])
def flow(
    reals,
    integers,
    hops,
    lookup,
    velocities,
    points,
    moved,
    logdets,
    width,
    count,
    total,
    row_stride,
    NDIM: tl.constexpr,
    BLOCK: tl.constexpr,
    SLACK: tl.constexpr,
    TERMS: tl.constexpr,
    STEPS: tl.constexpr,
    CLOSED: tl.constexpr,
):
    """Move ``total`` points, of which a row has ``count``. A row of velocities has ``width``."""
    mesh = (reals, integers, hops, lookup)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, row = at < total, tl.minimum(at, total - 1) // count
    own, source = velocities + row * width, points + row * row_stride + (at - row * count) * NDIM
    x, simplex, w, time = _start(mesh, own, source, inside, NDIM)
    start = _position(mesh, simplex, w)
    simplex, w, logdet, time, _ = _trace(
        mesh, own, simplex, w, time, None, STEPS, SLACK, TERMS, STEPS, 0
    )
    # The time that is left is zero, or NaN for a path that failed.
    end = _position(mesh, simplex, w)
    for axis in tl.static_range(NDIM):
        value = (x[axis] - start[axis]) + end[axis]
        if CLOSED:
            bound = tl.maximum(tl.abs(x[axis]), 1.0)
            value = tl.where(value > bound, bound, tl.where(value < -bound, -bound, value))
        tl.store(moved + at * NDIM + axis, value + time, inside)
    tl.store(logdets + at, logdet + time, inside)


@triton.jit
def _piece_back(
    field, duration, wall, later_trace, g, weight, SLACK: tl.constexpr, TERMS: tl.constexpr
):
    """From the gradient in a piece's end, that in its start and in each vertex's velocity."""
    slopes, a, cubic, jet = field
    remainder, quotient = _series(cubic, duration, TERMS, True)
    linear, by_vertex = _transposed(a), _transposed(slopes)

    # The trace jumps at a wall, so the time of a crossing matters, unless the path grazes it.
    if len(g) < 3:
        last = jet[len(g) + 1]
    else:
        last = _times((cubic[2], -cubic[1], cubic[0]), jet[1:])
    w1 = _plus(jet[1], 1.0, _times(remainder, jet[2 : len(g) + 1] + (last,)))
    fastest = tl.abs(w1[0])
    for k in tl.static_range(1, len(w1)):
        fastest = tl.maximum(fastest, tl.abs(w1[k]))
    for k in tl.static_range(len(w1)):
        head_on = (wall == k) & (w1[k] < -(SLACK**0.5) * fastest)
        g = _plus(
            g, tl.where(head_on, weight * (later_trace - cubic[0]) / w1[k], 0.0), by_vertex[k]
        )

    pulled = (g,)
    for k in tl.static_range(len(g)):
        pulled += (_times(pulled[k], linear),)
    # These are the gradients in v, Av and so on, as in ``kernel._to_vertices``.
    own, top = _times(remainder, pulled[: len(g)]), _times(quotient, pulled[: len(g)])
    by = (top,)
    for k in tl.static_range(len(g) - 1):
        part = _plus(_times(by[0], linear), remainder[len(g) - 1 - k], g)
        by = (_plus(part, cubic[k] * (k * 2 - 1), top),) + by
    jets, shares = _transposed(jet[: len(w1)]), ()
    for k in tl.static_range(len(w1)):
        shares += (_plus(_times(jets[k], (own,) + by), weight * duration, by_vertex[k]),)
    return _plus(g, 1.0, _times(remainder, pulled[1:])), shares


@triton.jit
def _scatter(mesh, out, width, row, simplex, shares, pending):
    """Add up the lanes that share a row and a simplex, and only then add to memory."""
    keys, vertices = simplex * simplex.shape[0] + row, tl.load(mesh[3])
    key = tl.min(tl.where(pending, keys, 2**31 - 1))
    while key < 2**31 - 1:
        chosen = pending & (keys == key)
        target = out + (key % simplex.shape[0]).to(tl.int64) * width
        for k in tl.static_range(len(shares)):
            vertex = tl.load(mesh[1] + 12 * (key // simplex.shape[0]) + k)
            for axis in tl.static_range(len(shares) - 1):
                total = tl.sum(tl.where(chosen, shares[k][axis], 0.0))
                place = target + vertex * (len(shares) - 1) + axis
                tl.atomic_add(place, total, vertex < vertices, sem="relaxed")
        pending &= ~chosen
        key = tl.min(tl.where(pending, keys, 2**31 - 1))


@triton.jit(do_not_specialize=["width", "count", "total", "row_stride", "share"])
def pull_back(
    reals,
    integers,
    hops,
    lookup,
    velocities,
    points,
    grad_moved,
    grad_logdet,
    grad_points,
    partial_sums,
    ring_reals,
    ring_codes,
    width,
    count,
    total,
    row_stride,
    share,
    NDIM: tl.constexpr,
    BLOCK: tl.constexpr,
    SLACK: tl.constexpr,
    TERMS: tl.constexpr,
    STEPS: tl.constexpr,
    RING: tl.constexpr,
    MAX_GRADIENT: tl.constexpr,
):
    """Each program takes ``share`` points, and adds row r's gradient to ``partial_sums[id + r]``.

    No two programs add to the same place, so the order of every sum is fixed.
    """
    mesh, lanes = (reals, integers, hops, lookup), tl.arange(0, BLOCK)
    program = tl.program_id(0).to(tl.int64)
    offset = program * (RING * BLOCK)
    ring = (ring_reals + offset * (NDIM + 2) + lanes, ring_codes + offset + lanes)
    first = program * share
    while first < tl.minimum((program + 1) * share, total):
        at = first + lanes
        inside, row = at < total, tl.minimum(at, total - 1) // count
        own, source = (
            velocities + row * width,
            points + row * row_stride + (at - row * count) * NDIM,
        )
        out, place = partial_sums + (program + first // count) * width, row - first // count
        origin, start, time = _start(mesh, own, source, inside, NDIM)[1:]
        g, weight = (), tl.load(grad_logdet + at, inside, 0.0)
        for axis in tl.static_range(NDIM):
            g += (tl.load(grad_moved + at * NDIM + axis, inside, 0.0),)

        unread, later_trace = tl.full((BLOCK,), STEPS, tl.int32), tl.zeros_like(weight)
        failed = time != time
        while tl.max(unread) > 0:
            left, unread = _trace(
                mesh, own, origin, start, time, ring, unread, SLACK, TERMS, STEPS, RING
            )[3:]
            tl.debug_barrier()
            failed |= left != left
            unread = tl.where(failed, 0, unread)
            held = tl.minimum(tl.max(unread), RING)
            while held > 0:
                reading, unread, held = unread > 0, tl.maximum(unread - 1, 0), held - 1
                code = tl.load(ring[1] + unread % RING * BLOCK, reading, 4)
                slot, w = ring[0] + unread % RING * ((NDIM + 2) * BLOCK), ()
                for k in tl.static_range(NDIM + 1):
                    w += (tl.load(slot + (k + 1) * BLOCK, reading, 0.0),)
                field, duration = _field(mesh, own, code // 8, w), tl.load(slot, reading, 0.0)
                before, shares = _piece_back(
                    field, duration, code % 8, later_trace, g, weight, SLACK, TERMS
                )
                _scatter(mesh, out, width, place.to(tl.int32), code // 8, shares, reading)
                # An overflow from upstream must stay one, since a gradient scaler looks for it.
                cut, bound = (), tl.full((), MAX_GRADIENT, weight.dtype)
                for axis in tl.static_range(NDIM):
                    x = before[axis]
                    cut += (tl.minimum(tl.maximum(x, -bound), bound) + 0.0 * x,)
                g, later_trace = _choose(reading, cut, g), field[2][0]
            tl.debug_barrier()

        spoilt = tl.where(failed, float("nan"), tl.zeros_like(weight))
        tl.atomic_add(out + place * width, spoilt, inside & failed, sem="relaxed")
        for axis in tl.static_range(NDIM):
            tl.store(grad_points + at * NDIM + axis, g[axis] + spoilt, inside)
        first += BLOCK
