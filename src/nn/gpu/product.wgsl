// A workgroup sums one slice of the depth for one square tile of `left · rightᵀ`.
//
// It brings `DEPTH` levels of both factors into workgroup memory at a time, as quads. A quad's four
// lines are `QUADS` apart, so that neighbouring invocations load and store neighbouring elements. An
// invocation has a block of 4 x 4 sums, or with 32 quads four of them.

const SIDE = 4u * QUADS;
const DEPTH = GROUP / QUADS;
const BLOCKS = QUADS * QUADS / GROUP;
// The spare quad keeps the levels in different banks.
const PITCH = QUADS + 1u;
const SPREAD = vec4(0u, QUADS, 2u * QUADS, 3u * QUADS);

var<workgroup> lefts: array<vec4<f32>, DEPTH * PITCH>;
var<workgroup> rights: array<vec4<f32>, DEPTH * PITCH>;

// The quad that an invocation loads: where its lines start, its level, and its place in workgroup memory.
struct Share { starts: vec4<u32>, level: u32, slot: u32 }

// Lines past the last repeat it. Their sums are never stored.
fn share_of(index: u32, first: u32, lines: u32, at: u32, across: u32, along: u32) -> Share {
    let quad = select(index % QUADS, index / DEPTH, along == 1u);
    let level = select(index / QUADS, index % DEPTH, along == 1u);
    return Share(at + min(first + quad + SPREAD, vec4(lines - 1u)) * across, level, level * PITCH + quad);
}

fn left_quad(own: Share, top: u32, end: u32) -> vec4<f32> {
    if top + own.level >= end { return vec4(0.0); }
    let i = own.starts + (top + own.level) * args.left_along;
    return vec4(left(i.x), left(i.y), left(i.z), left(i.w));
}

fn right_quad(own: Share, top: u32, end: u32) -> vec4<f32> {
    if top + own.level >= end { return vec4(0.0); }
    let i = own.starts + (top + own.level) * args.right_along;
    return vec4(right(i.x), right(i.y), right(i.z), right(i.w));
}

struct Block { a: vec4<f32>, b: vec4<f32>, c: vec4<f32>, d: vec4<f32> }

fn grown(sums: Block, x: vec4<f32>, y: vec4<f32>) -> Block {
    return Block(fma(x.xxxx, y, sums.a), fma(x.yyyy, y, sums.b), fma(x.zzzz, y, sums.c), fma(x.wwww, y, sums.d));
}

fn store_quad(at: u32, row: u32, column: u32, sums: vec4<f32>) {
    if row >= args.height || column >= args.width { return; }
    let columns = min(column + SPREAD, vec4(args.width - 1u));
    let i = row * args.width + columns;
    var others = vec4(
        extra_for(i.x, columns.x), extra_for(i.y, columns.y), extra_for(i.z, columns.z), extra_for(i.w, columns.w)
    );
    var rest = sums;
    for (var j = column; j < min(column + SIDE, args.width); j += QUADS) {
        set_result(at + row * args.width + j, ended(rest.x, others.x));
        rest = rest.yzwx;
        others = others.yzwx;
    }
}

@compute @workgroup_size(GROUP)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let slice = (args.first_group + group.x) / args.tiles;
    let tile = (args.first_group + group.x) % args.tiles;
    let row = tile / args.tiles_across * SIDE;
    let column = tile % args.tiles_across * SIDE;
    let begin = slice * args.slice_depth;
    let end = min(begin + args.slice_depth, args.depth);
    let of_left = share_of(index, row, args.height, 0u, args.left_across, args.left_along);
    let of_right = share_of(index, column, args.width, args.right_at, args.right_across, args.right_along);
    let down = index / 16u;
    let over = index % 16u;

    var first = Block();
    var second = Block();
    var third = Block();
    var fourth = Block();
    var left_sums = vec4(0.0);
    var next_left = left_quad(of_left, begin, end);
    var next_right = right_quad(of_right, begin, end);
    for (var top = begin; top < end; top += DEPTH) {
        lefts[of_left.slot] = next_left;
        rights[of_right.slot] = next_right;
        left_sums += next_left;
        workgroupBarrier();
        // These loads are under way while the products are summed.
        next_left = left_quad(of_left, top + DEPTH, end);
        next_right = right_quad(of_right, top + DEPTH, end);
        for (var level = 0u; level < DEPTH; level++) {
            let x = lefts[level * PITCH + down];
            let y = rights[level * PITCH + over];
            first = grown(first, x, y);
            if BLOCKS > 1u {
                let far_x = lefts[level * PITCH + down + 16u];
                let far_y = rights[level * PITCH + over + 16u];
                second = grown(second, x, far_y);
                third = grown(third, far_x, y);
                fourth = grown(fourth, far_x, far_y);
            }
        }
        workgroupBarrier();
    }

    // The sums take turns in `first.a`: indexing would put them in memory.
    let at = args.result_at + slice * args.size;
    for (var block = 0u; block < BLOCKS; block++) {
        for (var k = 0u; k < 4u; k++) {
            store_quad(at, row + down + block / 2u * 16u + k * QUADS, column + over + block % 2u * 16u, first.a);
            first = Block(first.b, first.c, first.d, first.a);
        }
        first = second;
        second = third;
        third = fourth;
    }

    // The sum of each line of `left` follows the matrix, if there is room for it.
    if args.size > args.height * args.width && column == 0u {
        lefts[of_left.slot] = left_sums;
        workgroupBarrier();
        if index < SIDE && row + index < args.height {
            var sums = vec4(0.0);
            for (var level = 0u; level < DEPTH; level++) { sums += lefts[level * PITCH + index % QUADS]; }
            set_result(at + args.height * args.width + row + index, checked(sums[index / QUADS]));
        }
    }
    report();
}
