//! Every shader that the Python tests compiled can be translated for Vulkan, Metal and DirectX 12.
//!
//! Shaders are put together at run time, so `make test` has pytest leave them in `PPO_CORE_GPU_SHADERS`.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use rayon::prelude::*;

/// The `.wgsl` files in and under a folder, with their text.
fn shaders(folder: &Path) -> Vec<(PathBuf, String)> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let each = paths.map(|path| match path.extension().is_some_and(|extension| extension == "wgsl") {
        true => vec![(path.clone(), fs::read_to_string(path).unwrap())],
        false if path.is_dir() => shaders(&path),
        false => Vec::new(),
    });
    each.flatten().collect()
}

fn translate(text: &str) -> Result<(), Box<dyn Error>> {
    let module = naga::front::wgsl::parse_str(text).map_err(|error| error.emit_to_string(text))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::SUBGROUP)
        .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
        .subgroup_operations(naga::valid::SubgroupOperationSet::all())
        .validate(&module)
        .map_err(|error| error.emit_to_string(text))?;
    spv::write_vec(&module, &info, &spv::Options { lang_version: (1, 3), ..Default::default() }, None)?;

    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    let (_, metal) = msl::write_string(&module, &info, &options, &Default::default())?;

    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
    let (mut written, pipeline) = (String::new(), Default::default());
    let direct = hlsl::Writer::new(&mut written, &options, &pipeline).write(&module, &info, None)?;

    // The writers skip an entry point that they cannot translate, and say so here.
    metal.entry_point_names.into_iter().next().ok_or("no entry point")??;
    direct.entry_point_names.into_iter().next().ok_or("no entry point")??;
    Ok(())
}

#[test]
#[ignore = "needs the shaders of a run of the Python tests"]
fn every_shader_translates() {
    let compiled = shaders(Path::new(&std::env::var_os("PPO_CORE_GPU_SHADERS").unwrap()));
    if compiled.is_empty() && std::env::var("PPO_CORE_REQUIRE_GPU").as_deref() != Ok("1") {
        return eprintln!("skipped: without a GPU adapter, the Python tests compile no shader");
    }
    compiled.par_iter().for_each(|(path, text)| {
        translate(text).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    });
    for (path, source) in shaders(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")) {
        assert!(compiled.iter().any(|(_, text)| text.contains(&source)), "no test uses {}", path.display());
    }
}

#[test]
fn a_shader_that_metal_cannot_run_fails() {
    let shader =
        |of| format!("var<workgroup> x: {of}; @compute @workgroup_size(1) fn main() {{ x += 1.0; }}");
    assert!(translate(&shader("f32")).is_ok() && translate(&shader("f64")).is_err());
}
