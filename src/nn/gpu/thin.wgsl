// An invocation sums one slice of the depth for one element of `left · rightᵀ`, or for one line of `left`.

fn apply(i: u32, unused: u32) {
    let element = i % args.size;
    let is_line = element >= args.height * args.width;
    let row = select(element / args.width, element - args.height * args.width, is_line);
    let column = element % args.width;
    let begin = i / args.size * args.slice_depth;
    var sum = 0.0;
    for (var level = begin; level < min(begin + args.slice_depth, args.depth); level++) {
        let factor = right(args.right_at + column * args.right_across + level * args.right_along);
        sum = fma(left(row * args.left_across + level * args.left_along), select(factor, 1.0, is_line), sum);
    }
    set_result(args.result_at + i, ended(sum, extra_for(i, column)));
}
