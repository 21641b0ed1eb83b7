"""Each update rule in its paper's form: per worker, x and y separate, y ascending, in float64.

Each function takes a `ReferenceContext`, a step count and the hyperparameters, and returns its
variables under the paper's symbols.
"""

import numpy as np

INIT_STREAM, DUAL_STREAM = 1, 2


def run_smoothed2_dsgdam(ctx, step_count, config):
    """Algorithm 1. The comments are its line numbers."""
    K, eta = ctx.workers, config.eta
    rho_x, rho_y = config.rho_eta2_x / eta**2, config.rho_eta2_y / eta**2

    def compute_gradient_F(k, x, y, x_hat, y_hat, xi):
        grad_x, grad_y = ctx.compute_gradient(k, x[k], y[k], xi)
        return (
            grad_x + config.gamma_x * (x[k] - x_hat[k]),
            grad_y - config.gamma_y * (y[k] - y_hat[k]),
        )

    x, y = x_hat, y_hat = ctx.get_initial_points()
    initial_batches = [ctx.get_batch(k, 0, config.first_batch_size, INIT_STREAM) for k in K]
    u, v = p, q = _unzip(compute_gradient_F(k, x, y, x_hat, y_hat, initial_batches[k]) for k in K)
    for t in range(step_count):
        x1, y1, x_hat1, y_hat1, u1, v1, p1, q1 = ([None] * len(K) for _ in range(8))
        for k in K:
            x_tilde = ctx.mix(k, x) - config.beta_x * p[k]  # 2
            x1[k] = x[k] + eta * (x_tilde - x[k])
            y_tilde = ctx.project(ctx.mix(k, y) + config.beta_y * q[k])  # 3
            y1[k] = y[k] + eta * (y_tilde - y[k])
            x_hat_tilde = ctx.mix(k, x_hat) + config.beta_hat_x * (x1[k] - x_hat[k])  # 4
            x_hat1[k] = x_hat[k] + eta * (x_hat_tilde - x_hat[k])
            y_hat_tilde = ctx.mix(k, y_hat) + config.beta_hat_y * (y1[k] - y_hat[k])  # 5
            y_hat1[k] = y_hat[k] + eta * (y_hat_tilde - y_hat[k])
            xi = ctx.get_batch(k, t)
            old = compute_gradient_F(k, x, y, x_hat, y_hat, xi)
            new = compute_gradient_F(k, x1, y1, x_hat1, y_hat1, xi)
            u1[k] = (1 - rho_x * eta**2) * (u[k] - old[0]) + new[0]  # 6
            v1[k] = (1 - rho_y * eta**2) * (v[k] - old[1]) + new[1]  # 7
            p1[k] = ctx.mix(k, p) + u1[k] - u[k]  # 8
            q1[k] = ctx.mix(k, q) + v1[k] - v[k]
        x, y, x_hat, y_hat, u, v, p, q = x1, y1, x_hat1, y_hat1, u1, v1, p1, q1
    return {"x": x, "y": y, "x_hat": x_hat, "y_hat": y_hat, "u": u, "v": v, "p": p, "q": q}


def run_dsgda(ctx, step_count, config):
    K, (x, y) = ctx.workers, ctx.get_initial_points()
    u, v = p, q = _unzip(
        ctx.compute_gradient(k, x[k], y[k], ctx.get_batch(k, 0, stream=INIT_STREAM)) for k in K
    )
    for t in range(step_count):
        x = [ctx.mix(k, x) - config.step_size_x * p[k] for k in K]
        y = [ctx.project(ctx.mix(k, y) + config.step_size_y * q[k]) for k in K]
        u1, v1 = _unzip(ctx.compute_gradient(k, x[k], y[k], ctx.get_batch(k, t)) for k in K)
        p = [ctx.mix(k, p) + u1[k] - u[k] for k in K]
        q = [ctx.mix(k, q) + v1[k] - v[k] for k in K]
        u, v = u1, v1
    return {"x": x, "y": y, "u": u, "v": v, "p": p, "q": q}


def run_dm_hsgd(ctx, step_count, config):
    def update_iterate(x, y, p, q):
        x_half = [x[k] - config.step_size_x * p[k] for k in ctx.workers]
        y_half = [y[k] + config.step_size_y * q[k] for k in ctx.workers]
        return _mix(ctx, x_half), [ctx.project(y_k) for y_k in _mix(ctx, y_half)]

    return _run_tracking(
        ctx, step_count, config.first_batch_size, update_iterate, _make_storm(ctx, config), _mix
    )


def run_dm_gda(ctx, step_count, config):
    def update_iterate(x, y, p, q):
        K, eta = ctx.workers, config.eta
        alpha_x, alpha_y = config.step_size_x / eta, config.step_size_y / eta
        return (
            [x[k] + eta * (ctx.mix(k, x) - alpha_x * p[k] - x[k]) for k in K],
            [y[k] + eta * (ctx.project(ctx.mix(k, y) + alpha_y * q[k]) - y[k]) for k in K],
        )

    return _run_tracking(
        ctx, step_count, config.first_batch_size, update_iterate, _make_storm(ctx, config), _mix
    )


def run_dgda_vr(ctx, step_count, config):
    def update_iterate(x, y, p, q):
        return (
            [ctx.mix(k, x) - config.step_size_x * p[k] for k in ctx.workers],
            [ctx.project(ctx.mix(k, y) + config.step_size_y * q[k]) for k in ctx.workers],
        )

    spider = _make_spider(
        ctx, config, is_restart_step=lambda t: (t + 1) % config.restart_every == 0
    )
    return _run_tracking(ctx, step_count, config.large_batch_size, update_iterate, spider, _mix)


def run_dream(ctx, step_count, config):
    lambda_2 = np.sort(abs(np.linalg.eigvalsh(ctx.weights)))[-2]
    theta = (1 - np.sqrt(1 - lambda_2**2)) / (1 + np.sqrt(1 - lambda_2**2))

    def fast_mix(ctx, v):
        v_old = v
        for _ in range(config.mix_rounds):
            v_old, v = (v, [(1 + theta) * ctx.mix(k, v) - theta * v_old[k] for k in ctx.workers])
        return v

    def update_iterate(x, y, p, q):
        return (
            fast_mix(ctx, [x[k] - config.step_size_x * p[k] for k in ctx.workers]),
            fast_mix(ctx, [ctx.project(y[k] + config.step_size_y * q[k]) for k in ctx.workers]),
        )

    page = _make_spider(
        ctx, config, is_restart_step=lambda t: ctx.coin(t) < config.restart_probability
    )
    return _run_tracking(ctx, step_count, config.large_batch_size, update_iterate, page, fast_mix)


def run_smoothed_sagda(ctx, step_count, config):
    (x,), (y,) = ctx.get_initial_points()
    x_hat = x
    for t in range(step_count):
        x = x - config.step_size_x * (
            ctx.compute_gradient(0, x, y, ctx.get_batch(0, t))[0] + config.gamma * (x - x_hat)
        )
        y = ctx.project(
            y
            + config.step_size_y
            * ctx.compute_gradient(0, x, y, ctx.get_batch(0, t, stream=DUAL_STREAM))[1]
        )
        x_hat = x_hat + config.beta_hat * (x - x_hat)
    return {"x": [x], "y": [y], "x_hat": [x_hat]}


def run_local_sgda(ctx, step_count, config):
    x, y = ctx.get_initial_points()
    for t in range(step_count):
        for k in ctx.workers:
            grad_x, grad_y = ctx.compute_gradient(k, x[k], y[k], ctx.get_batch(k, t))
            x[k] = x[k] - config.step_size_x / (1 + config.decay * t) * grad_x
            y[k] = ctx.project(y[k] + config.step_size_y / (1 + config.decay * t) * grad_y)
        if (t + 1) % config.local_steps == 0:
            x, y = ctx.average(x), ctx.average(y)
    return {"x": x, "y": y}


def run_local_sgda_plus(ctx, step_count, config):
    x, y = ctx.get_initial_points()
    x_tilde = x[0]
    for t in range(step_count):
        for k in ctx.workers:
            xi = ctx.get_batch(k, t)
            grad_x, grad_y = (
                ctx.compute_gradient(k, x[k], y[k], xi)[0],
                ctx.compute_gradient(k, x_tilde, y[k], xi)[1],
            )
            x[k], y[k] = (
                x[k] - config.step_size_x * grad_x,
                ctx.project(y[k] + config.step_size_y * grad_y),
            )
        if (t + 1) % config.local_steps == 0:
            x, y = ctx.average(x), ctx.average(y)
        if (t + 1) % config.snapshot_every == 0:
            x_tilde = sum(x) / len(x)
    return {"x": x, "y": y}


def _run_tracking(ctx, step_count, initial_batch_size, update_iterate, update_estimate, mix):
    """The shared loop of the four methods with `p⁺ = mix(p + u⁺ − u)`."""
    K, (x, y) = ctx.workers, ctx.get_initial_points()
    u, v = p, q = _unzip(
        ctx.compute_gradient(k, x[k], y[k], ctx.get_batch(k, 0, initial_batch_size, INIT_STREAM))
        for k in K
    )
    for t in range(step_count):
        x1, y1 = update_iterate(x, y, p, q)
        u1, v1 = _unzip(update_estimate(k, t, u[k], v[k], (x[k], y[k]), (x1[k], y1[k])) for k in K)
        p = mix(ctx, [p[k] + u1[k] - u[k] for k in K])
        q = mix(ctx, [q[k] + v1[k] - v[k] for k in K])
        x, y, u, v = x1, y1, u1, v1
    return {"x": x, "y": y, "u": u, "v": v, "p": p, "q": q}


def _make_storm(ctx, config):
    def update_estimate(k, t, u, v, z_old, z_new):
        old, new = (
            ctx.compute_gradient(k, *point, ctx.get_batch(k, t)) for point in (z_old, z_new)
        )
        return (
            (1 - config.storm_weight_x) * (u - old[0]) + new[0],
            (1 - config.storm_weight_y) * (v - old[1]) + new[1],
        )

    return update_estimate


def _make_spider(ctx, config, is_restart_step):
    def update_estimate(k, t, u, v, z_old, z_new):
        if is_restart_step(t):
            return ctx.compute_gradient(k, *z_new, ctx.get_batch(k, t, config.large_batch_size))
        old, new = (
            ctx.compute_gradient(k, *point, ctx.get_batch(k, t)) for point in (z_old, z_new)
        )
        return u + new[0] - old[0], v + new[1] - old[1]

    return update_estimate


def _mix(ctx, values):
    return [ctx.mix(k, values) for k in ctx.workers]


def _unzip(pairs):
    return tuple(map(list, zip(*pairs, strict=True)))
