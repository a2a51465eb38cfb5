//! The images that a model gets under each kind of config, against timm's and Transformers' own.

use std::fs;

use crate::{bitmend, json, python, refuses};

#[test]
fn a_model_gets_the_pixels_that_its_own_library_would_give_it() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    if !python::run(include_str!("pipelines.py"), root) {
        return;
    }
    let run = |name: &str| {
        let file = if cfg!(feature = "torch") { "model.pt" } else { "model.onnx" };
        let mut command = bitmend(["run", "--policy", "off", "--model"]);
        command.arg(root.join("models").join(name).join(file));
        command.args((0..4).map(|number| root.join(format!("{number}.png"))));
        command.env("ORT_DYLIB_PATH", fs::read_to_string(root.join("library")).unwrap());
        command
    };
    let mut compared = 0;
    for entry in fs::read_dir(root.join("models")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let (document, stderr) = json(&mut run(&name), 0);
        assert_eq!(stderr, "", "{name}");
        for image in document["images"].as_array().unwrap() {
            // The class is the worst pixel's error, and the filters round differently.
            assert!(image["class"].as_u64().unwrap() <= 2, "{name}: {image}");
            compared += 1;
        }
    }
    assert_eq!(compared, 16 * 4);

    let config = root.join("models/border/config.json");
    let text = fs::read_to_string(&config).unwrap();
    fs::write(&config, text.replace("border", "mirror")).unwrap();
    let (document, stderr) = json(&mut run("border"), 0);
    assert!(document["images"][0]["class"].as_u64().unwrap() > 20, "{document}");
    assert!(stderr.contains("config.json: crop_mode `mirror` is not followed"), "{stderr}");

    let config = root.join("models/Bit/preprocessor_config.json");
    fs::write(config, r#"{"size": 32, "crop_size": {"height": 0, "width": 32}}"#).unwrap();
    refuses(&mut run("Bit"), "preprocessor_config.json: the image size must be");
}
