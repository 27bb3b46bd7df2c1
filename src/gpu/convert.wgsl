// An element as a float and as an index, as the host would read it.

struct Number { value: f32, index: u32 }

const NO_INDEX = 0xffffffffu;

fn of_long(words: vec2<u32>) -> Number {
    let negative = is_signed && words.y >= 0x80000000u;
    let size = select(words, vec2(0u - words.x, ~words.y + u32(words.x == 0u)), negative);
    let value = f32(size.y) * 4294967296.0 + f32(size.x);
    return Number(select(value, -value, negative), select(NO_INDEX, words.x, words.y == 0u));
}

fn of_float(x: f32) -> Number {
    let bits = bitcast<u32>(x);
    // By bits, as a device may take a subnormal for 0.
    let whole = bits << 1u == 0u || (bits >= 0x3f800000u && bits < 0x4f800000u && x == floor(x));
    return Number(x, select(NO_INDEX, u32(x), whole));
}

fn as_flag(x: Number) -> bool {
    fail_if(x.index > 1u);
    return x.index == 1u;
}
