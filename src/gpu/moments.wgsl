// The moments of a row, in one pass (Chan et al., 1979). `x` is an origin, the mean's distance from it,
// the sum of squared deviations and the least value. The origin is a value near the mean.

fn empty() -> Acc { return Acc(vec4(0.0, 0.0, 0.0, LARGEST), vec4(0u)); }

fn merge(a: Acc, b: Acc) -> Acc {
    if a.n.x == 0u { return b; }
    if b.n.x == 0u { return a; }
    let count = a.n.x + b.n.x;
    let apart = (b.x.x - a.x.x) + (b.x.y - a.x.y);
    let step = apart / f32(count);
    let from_a = vec2(a.x.x, a.x.y + step * f32(b.n.x));
    let from_b = vec2(b.x.x, b.x.y - step * f32(a.n.x));
    let mean = select(from_a, from_b, abs(from_b.y) < abs(from_a.y));
    let squares = a.x.z + b.x.z + (step * f32(a.n.x)) * (apart * f32(b.n.x));
    let varied = a.n.w | b.n.w | u32(a.x.x != b.x.x);
    return Acc(vec4(mean, squares, min(a.x.w, b.x.w)), vec4(count, 0u, 0u, varied));
}
