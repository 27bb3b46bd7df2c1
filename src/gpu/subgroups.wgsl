// An invocation's place in its workgroup, and the exchange of accumulators within a subgroup.

struct Place {
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) within: u32,
}

fn index_of(place: Place) -> u32 { return place.subgroup * place.size + place.within; }
fn subgroup_size_of(place: Place) -> u32 { return place.size; }

fn from_above(own: Acc, distance: u32) -> Acc {
    return Acc(subgroupShuffleDown(own.x, distance), subgroupShuffleDown(own.n, distance));
}
