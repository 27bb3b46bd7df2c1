// `subgroups.wgsl` for an adapter without them: each invocation is one.

struct Place { @builtin(local_invocation_index) index: u32 }

fn index_of(place: Place) -> u32 { return place.index; }
fn subgroup_size_of(place: Place) -> u32 { return 1u; }
fn from_above(own: Acc, distance: u32) -> Acc { return own; }
