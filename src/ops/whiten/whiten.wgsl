fn formula(i: u32, row: u32) -> f32 {
    let whole = totals(0u);
    if !varies(whole) { return 0.0; }
    return (values(i) - origin_of(whole) - shift_of(whole)) / (std_of(whole, args.ddof) + args.eps);
}
