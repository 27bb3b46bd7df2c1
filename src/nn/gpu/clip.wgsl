// What a gradient of this norm is multiplied by.
fn clip_factor(norm: f32, most: f32) -> f32 {
    if norm + 1e-6 > most { return most / (norm + 1e-6); }
    return 1.0;
}
