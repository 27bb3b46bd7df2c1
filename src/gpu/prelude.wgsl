// What every shader starts with. WGSL promises nothing about NaN and infinity, so they are told by bits.

@group(0) @binding(0) var<uniform> args: Args;
@group(0) @binding(1) var<storage, read_write> status: array<atomic<u32>, 1024>;

const GROUP = 256u;
const LARGEST = 3.4028234e38;

// A reduction's accumulator.
struct Acc { x: vec4<f32>, n: vec4<u32> }

// A scan's map, `state -> gain * state + offset`. A state is a map with no gain.
struct Link { gain: f32, offset: f32, mark: u32, padding: u32 }

var<private> failed: bool;

fn fail_if(bad: bool) { failed |= bad; }

// Every `main` ends with this.
fn report() {
    if failed { atomicStore(&status[args.ticket % 1024u], args.ticket); }
}

fn is_finite(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) < 0x7f800000u; }
fn is_nan(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u; }
fn is_minus_infinity(x: f32) -> bool { return bitcast<u32>(x) == 0xff800000u; }

// `x`, which must be finite.
fn checked(x: f32) -> f32 {
    fail_if(!is_finite(x));
    return x;
}

// `exp(x) - 1 - x`, by its series where that cancels.
fn exp_excess(x: f32) -> f32 {
    if abs(x) > 0.75 { return exp(x) - 1.0 - x; }
    let tail = 1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0 + x / 362880.0));
    return x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0 + x * tail))));
}
