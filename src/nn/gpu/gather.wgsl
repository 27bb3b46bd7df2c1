// Copies rows by number, from the part of the source that is bound.

fn apply(i: u32, row: u32) {
    let number = order(args.first + i / args.width);
    fail_if(number >= args.count);
    let at = number * args.width + i % args.width;
    if number < args.count && at >= args.low && at < args.high {
        fail_if(abs(checked(source(at))) > args.largest);
        set_picked(i, source(at));
    }
}
