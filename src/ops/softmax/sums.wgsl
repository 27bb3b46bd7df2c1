fn row_counts(row: u32) -> bool { return mask(row / args.choices); }

// One logit as a part of its choice.
fn load(i: u32, row: u32) -> Acc {
    if is_minus_infinity(logits(i)) { return empty(); }
    let logit = checked(logits(i));
    let is_chosen = i - row_start(row) == chosen(row);
    return Acc(vec4(logit, 1.0, 0.0, select(0.0, logit, is_chosen)), vec4(u32(is_chosen), 0u, 0u, 0u));
}
