use std::{env, fs, path::Path};

use prost::Message;

#[test]
fn generated_code_matches_the_proto_file() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let fresh = tempfile::tempdir().unwrap();
    let descriptors = protox::compile(["quotapool/v1/quota.proto"], [root.join("proto")]).unwrap();
    let mut for_reflection = descriptors.clone();
    for_reflection.file.iter_mut().for_each(|file| file.source_code_info = None);
    fs::write(fresh.path().join("descriptors.bin"), for_reflection.encode_to_vec()).unwrap();
    tonic_prost_build::configure().out_dir(fresh.path()).compile_fds(descriptors).unwrap();

    for file in ["quotapool.v1.rs", "descriptors.bin"] {
        let committed = root.join("crates/proto/src/generated").join(file);
        let expected = fs::read(fresh.path().join(file)).unwrap();
        if env::var_os("QUOTAPOOL_REGENERATE").is_some() {
            fs::write(&committed, &expected).unwrap();
        }
        let is_current = fs::read(committed).unwrap() == expected;
        assert!(is_current, "{file} is stale; run this test with QUOTAPOOL_REGENERATE=1");
    }
}
