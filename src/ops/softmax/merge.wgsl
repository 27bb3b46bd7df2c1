// Merges two parts of a choice by measuring both from the higher peak.

fn empty() -> Acc { return Acc(vec4(-LARGEST, 0.0, 0.0, 0.0), vec4(0u)); }

fn merge(a: Acc, b: Acc) -> Acc {
    let high = select(a.x, b.x, b.x.x > a.x.x);
    let low = select(b.x, a.x, b.x.x > a.x.x);
    let drop = 2.0 * max((0.5 * low.x - 0.5 * high.x) * args.sharpness, -43.5);
    let factor = select(exp(drop), 0.0, drop < -86.0);
    let sums = high.yz + factor * vec2(low.y, low.z + drop * low.y);
    return Acc(vec4(high.x, sums, a.x.w + b.x.w), a.n + b.n);
}
