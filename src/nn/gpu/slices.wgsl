// Adds up the slices of a product, in their order.

fn apply(i: u32, row: u32) {
    var sum = 0.0;
    for (var slice = 0u; slice < args.slices; slice++) {
        sum += partial(slice * args.items + i);
    }
    set_result(args.result_at + i, ended(sum, extra_for(i, i % args.width)));
}
