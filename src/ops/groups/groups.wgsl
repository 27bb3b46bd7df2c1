fn formula(i: u32, row: u32) -> f32 {
    let group = totals(row);
    let reward = values(i);
    if is_nan(reward) || !varies(group) { return 0.0; }
    var difference = reward - origin_of(group) - shift_of(group);
    if leaves_one_out { difference *= count_of(group) / (count_of(group) - 1.0); }
    if from_min { difference = reward - lowest_of(group); }
    if has_middles {
        let middle = middles(row);
        difference = reward - middle.x.w;
        if middle.n.x <= group.n.x / 2u { difference -= 0.5 * (-middle.x.z - middle.x.w); }
    }
    if by_group { return difference / (std_of(group, args.ddof) + args.eps); }
    if has_batch { return difference / (std_of(batch(0u), args.ddof) + args.eps); }
    return difference;
}
