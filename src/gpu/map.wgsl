// Calls the formula's `apply(i, row)` on every item. Neighbouring invocations take neighbouring quads.

@compute @workgroup_size(GROUP)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let first = (args.first_group + group.x) * args.group_items;
    let end = min(first + args.group_items, args.items);
    for (var at = first + LANES * index; at < end; at += LANES * GROUP) {
        fetch(at);
        for (var k = 0u; k < LANES; k++) {
            if at + k < end { apply(at + k, row_of(at + k)); }
            turn();
        }
        store(at, end - at);
    }
    report();
}
