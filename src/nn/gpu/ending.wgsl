// What becomes of a product's sums. `extra` is a bias for each column, or an activation's output for each sum.

const BIAS = 1u;
const SLOPE = 2u;

fn extra_for(i: u32, column: u32) -> f32 {
    if args.ending == BIAS { return extra(args.bias_at + column); }
    if args.ending == SLOPE { return extra(i); }
    return 0.0;
}

// A factor that is not finite makes every sum that it is in so too.
fn ended(sum: f32, other: f32) -> f32 {
    if args.ending == SLOPE { return checked(sum) * slope(other); }
    return activated(checked(sum + other));
}
