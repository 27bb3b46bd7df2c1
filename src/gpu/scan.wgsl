// The affine scan, backward in time. A workgroup takes a span of steps of some series, a tile at a time.
// In a tile, `args.columns` invocations lie side by side, and each takes `args.steps` consecutive steps.
// A quad is four series at one step (`across`), or four steps of the only series, which then count as one.
//
// The formula gives `link(i, row) -> Link`, `start(row, column) -> Link` (the state after a row's
// last step) and `emit(i, row, entering: Link)`. Of the marks, the earliest that is not 0 prevails.

const SERIES = select(1u, 4u, across);
const IDENTITY = Link(1.0, 0.0, 0u, 0u);

// The links of an invocation's series.
struct Links { gain: vec4<f32>, offset: vec4<f32>, mark: vec4<u32> }

var<workgroup> of_four: array<Links, select(1u, GROUP, across)>;
var<workgroup> of_one: array<Link, select(GROUP, 1u, across)>;

fn four(one: Link) -> Links { return Links(vec4(one.gain), vec4(one.offset), vec4(one.mark)); }
fn front(all: Links) -> Link { return Link(all.gain.x, all.offset.x, all.mark.x, 0u); }
fn turned(all: Links) -> Links { return Links(all.gain.yzwx, all.offset.yzwx, all.mark.yzwx); }

fn with_front(all: Links, one: Link) -> Links {
    return Links(vec4(one.gain, all.gain.yzw), vec4(one.offset, all.offset.yzw), vec4(one.mark, all.mark.yzw));
}

fn publish(index: u32, own: Links) {
    if across { of_four[index] = own; } else { of_one[index] = front(own); }
}

fn published(index: u32) -> Links {
    if across { return of_four[index]; }
    return four(of_one[index]);
}

// A product in which 0 prevails: nothing crosses a gain of 0, and a gain that overflowed leaves 0 alone.
fn times_all(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> {
    return select(a * b, vec4(0.0), (a == vec4(0.0)) | (b == vec4(0.0)));
}

// `early` after `late`.
fn compose_all(early: Links, late: Links) -> Links {
    let mark = select(early.mark, late.mark, early.mark == vec4(0u));
    return Links(times_all(early.gain, late.gain), times_all(early.gain, late.offset) + early.offset, mark);
}

fn times(a: f32, b: f32) -> f32 { return times_all(vec4(a), vec4(b)).x; }
fn compose(early: Link, late: Link) -> Link { return front(compose_all(four(early), four(late))); }

// Takes a series' state back through one element. Rows follow each other in time, and each restarts it.
fn step_back(state: Link, i: u32, column: u32, writes: bool) -> Link {
    let row = row_of(i);
    var entering = state;
    if i + args.width >= found_start + found_len { entering = start(row, column); }
    // Before `emit`, which may overwrite what it is made of.
    let map = link(i, row);
    if writes { emit(i, row, entering); }
    return compose(map, entering);
}

fn sweep(entering: Links, first: u32, end: u32, column: u32, writes: bool) -> Links {
    var all = entering;
    for (var t = end; t > first; t--) {
        let at = (t - 1u) * args.stride + column;
        fetch(at);
        for (var n = 1u; n <= LANES; n++) {
            let k = LANES - n;
            turn_back();
            if across { all = turned(turned(turned(all))); }
            if across || at + k < args.items {
                all = with_front(all, step_back(front(all), at + k, column + k % SERIES, writes));
            }
        }
        if writes { store(at, args.items - at); }
    }
    return all;
}

// Leaves in workgroup memory, for each invocation, the map of its steps and the later ones of the tile.
fn scan_tile(index: u32, of_own_steps: Links) {
    var own = of_own_steps;
    for (var distance = args.columns; distance < GROUP; distance *= 2u) {
        workgroupBarrier();
        publish(index, own);
        workgroupBarrier();
        if index + distance < GROUP { own = compose_all(own, published(index + distance)); }
    }
    workgroupBarrier();
    publish(index, own);
    workgroupBarrier();
}

@compute @workgroup_size(GROUP)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let span = (args.first_group + group.x) / args.strips;
    let beside = index & (args.columns - 1u);
    let column = ((args.first_group + group.x - span * args.strips) * args.columns + beside) * SERIES;
    let slot = span * args.width + column;
    let low = args.first_step + span * args.span;
    let high = min(low + args.span, args.end_step);
    // Without a state to start from, the span starts where its last row ends.
    var top = high;
    if !has_span_links {
        let last_row = search_row(min(high * args.stride, args.items) - 1u);
        top = (row_start(last_row + 1u) + args.stride - 1u) / args.stride;
    }

    var carried = four(IDENTITY);
    if has_span_links && !summarises && column < args.width {
        for (var k = 0u; k < SERIES; k++) {
            carried = with_front(carried, span_links(slot + k));
            if across { carried = turned(carried); }
        }
    }
    let shift = countTrailingZeros(args.columns);
    let tile_steps = (GROUP >> shift) * args.steps;
    for (var tile = (top - low + tile_steps - 1u) / tile_steps; tile > 0u; tile--) {
        let first = low + (tile - 1u) * tile_steps + (index >> shift) * args.steps;
        let end = select(0u, min(first + args.steps, top), column < args.width);
        var state = carried;
        if args.columns < GROUP {
            scan_tile(index, sweep(four(IDENTITY), first, end, column, false));
            if index + args.columns < GROUP { state = compose_all(published(index + args.columns), carried); }
            carried = compose_all(published(beside), carried);
        }
        if !summarises && first < high { state = sweep(state, first, end, column, true); }
        if args.columns == GROUP { carried = state; }
    }
    if keeps_links && index < args.columns && column < args.width {
        for (var k = 0u; k < SERIES; k++) {
            set_span_links(slot + k, front(carried));
            carried = turned(carried);
        }
    }
    report();
}
