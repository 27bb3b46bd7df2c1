// The activations. `args.activation` is the place of one in `Activation`; any other number is none.

// Hardware's own `tanh` may overflow, and may have no relative accuracy near 0.
fn careful_tanh(x: f32) -> f32 {
    let size = min(abs(x), 10.0);
    let square = size * size;
    // Lambert's continued fraction.
    let near = size - size * square * (315.0 + 14.0 * square) / (945.0 + square * (420.0 + 15.0 * square));
    let far = 1.0 - 2.0 / (exp(2.0 * size) + 1.0);
    return sign(x) * select(far, near, size < 0.75);
}

fn elu(x: f32) -> f32 {
    if x > 0.0 { return x; }
    if x > -0.5 { return x + exp_excess(x); }
    return exp(max(x, -20.0)) - 1.0;
}

fn activated(x: f32) -> f32 {
    switch args.activation {
        case 0u: { return careful_tanh(x); }
        case 1u: { return max(x, 0.0); }
        case 2u: { return elu(x); }
        default: { return x; }
    }
}

// The derivative where the activation's output is `y`.
fn slope(y: f32) -> f32 {
    switch args.activation {
        case 0u: { return fma(-y, y, 1.0); }
        case 1u: { return f32(y > 0.0); }
        default: { return min(y, 0.0) + 1.0; }
    }
}
