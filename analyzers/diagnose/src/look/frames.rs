//! Which frames of a Python stack are worth naming: the function that a user would edit, and what it calls.
//!
//! A trace's paths are relative to the folder that Python imported them from, so a path begins with its package.

use std::collections::HashMap;
use std::sync::LazyLock;

use marey_graph::Frame;

/// Packages whose functions only carry out what their callers ask for. The file lists the modules of
/// `sys.stdlib_module_names` that are written in Python, but for names such as `profile` that scripts often have.
const MACHINERY: &str = concat!("torch numpy marey triton typing_extensions ", include_str!("standard_library.txt"));
/// Packages whose functions tell a user much, but are not theirs to edit.
const LIBRARIES: &str = "PIL accelerate albumentations boto3 botocore comet_ml cv2 datasets deepspeed diffusers einops \
    fsspec h5py librosa lightning lightning_fabric matplotlib mlflow pandas peft pyarrow pytorch_lightning requests \
    safetensors scipy sklearn tensorboard timm tokenizers torchaudio torchmetrics torchvision tqdm transformers trl \
    urllib3 vllm wandb";
/// Functions that only pass a call on.
const WRAPPERS: [&str; 8] = ["wrapper", "wrapped", "inner", "decorate_context", "__call__", "around", "new_func", "fn"];

#[derive(Clone, Copy, PartialEq)]
enum Owner {
    Machinery,
    Library,
    User,
}

static OWNERS: LazyLock<HashMap<&str, Owner>> = LazyLock::new(|| {
    let owned_by = |packages: &'static str, owner| packages.split_whitespace().map(move |package| (package, owner));
    owned_by(MACHINERY, Owner::Machinery).chain(owned_by(LIBRARIES, Owner::Library)).collect()
});

fn owner(frame: &Frame) -> Owner {
    // Such as `<frozen runpy>` or `<string>`.
    let Some(file) = frame.file.filter(|file| !file.starts_with('<')) else { return Owner::Machinery };
    let file = file.rsplit_once("-packages/").map_or(file, |(_, in_package)| in_package);
    let in_python = file.rsplit_once("/lib/python3").and_then(|(_, rest)| rest.split_once('/'));
    let file = in_python.map_or(file, |(_, in_library)| in_library);
    let package = file.split(['/', '\\', '.']).next().unwrap_or_default();
    OWNERS.get(package).copied().unwrap_or(Owner::User)
}

/// Without the class or the function that it is defined in.
fn own_name<'a>(frame: &Frame<'a>) -> &'a str {
    frame.name.rsplit('.').next().unwrap_or_default()
}

fn is_top_level(frame: &Frame) -> bool {
    matches!(frame.name, "<module>" | "main")
}

/// A comprehension is a line of the function around it, and a wrapper or a hook of marey's is nothing of its own.
fn without_trivial_frames<'a>(stack: &[Frame<'a>]) -> Vec<Frame<'a>> {
    let mut frames = Vec::<Frame>::new();
    let is_our_hook = |frame: &&Frame| frame.file.is_some_and(|file| file.starts_with("marey/"));
    for frame in stack.iter().filter(|frame| !is_our_hook(frame)) {
        let name = own_name(frame);
        if matches!(name, "<listcomp>" | "<genexpr>" | "<dictcomp>" | "<setcomp>" | "<lambda>") {
            if let Some(around) = frames.last_mut().filter(|around| around.file == frame.file) {
                around.line = frame.line;
            }
        } else if !WRAPPERS.contains(&name) || (name == "__call__" && owner(frame) == Owner::User) {
            frames.push(*frame);
        }
    }
    frames
}

/// Up to three frames of a stack that is given outermost first. They are the innermost of the user's own, the innermost
/// of a library below that, and the function of PyTorch or Python that either calls.
pub(crate) fn frames_to_name<'a>(stack: &[Frame<'a>]) -> Vec<Frame<'a>> {
    let frames = without_trivial_frames(stack);
    let Some(deepest) = frames.iter().rposition(|frame| owner(frame) != Owner::Machinery) else { return Vec::new() };
    let mut named = Vec::new();
    if let Some(own) = frames[..deepest].iter().rfind(|frame| owner(frame) == Owner::User)
        && owner(&frames[deepest]) == Owner::Library
        && !is_top_level(own)
    {
        named.push(*own);
    }
    named.push(frames[deepest]);
    let is_public = |callee: &&Frame| callee.file.is_some() && !own_name(callee).starts_with(['_', '<']);
    named.extend(frames.get(deepest + 1).filter(is_public));
    named
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(stack: &str) -> String {
        let frames: Vec<_> = stack.split(", ").map(Frame::parse).collect();
        let named = frames_to_name(&frames);
        named.iter().map(|frame| format!("{}:{}", frame.name, frame.line.unwrap())).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_users_function_and_its_callee_are_named_and_what_lies_between_is_not() {
        assert_eq!(named("<module> (a.py:9), log (a.py:3), log.<locals>.<genexpr> (a.py:4)"), "log:4");
        assert_eq!(
            named("main (a.py:9), keep (a.py:2), save (torch/serialization.py:7), _save (torch/s.py:1)"),
            "keep:2 save:7"
        );
        assert_eq!(
            named("step (a.py:5), wrapper (timm/x.py:1), run (timm/x.py:2), resize (PIL/Image.py:8)"),
            "step:5 resize:8"
        );
        assert_eq!(named("main (a.py:9), resize (/v/lib/python3.9/site-packages/PIL/Image.py:8)"), "resize:8");
        assert_eq!(named("score (a.py:2), ratio (difflib.py:6), find_longest_match (difflib.py:3)"), "score:2 ratio:6");
        assert_eq!(named("_bootstrap (threading.py:1), wait (/usr/lib/python3.11/threading.py:2)"), "");
    }
}
