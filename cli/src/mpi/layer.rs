//! Preloads the MPI layer.

use anyhow::Result;

use super::plugins;
use super::settings::{Merged, Settings};

/// The loader has no way to quote these.
const SEPARATORS: [char; 2] = [':', ' '];

/// It comes after the user's own preloads, which sanitizers need, and replaces any other copy.
pub fn preload(settings: &mut Settings) -> Result<()> {
    let file = plugins::layer()?;
    let path = match file.to_str().filter(|it| !it.contains(SEPARATORS)) {
        Some(path) => path,
        None => {
            settings.prepend("LD_LIBRARY_PATH", &plugins::layer_folder()?, "")?;
            plugins::LAYER
        }
    };
    settings.merge("LD_PRELOAD", |given| {
        // This may be the start of a shell's command, as in `sh -c "LD_PRELOAD=tool ./program"`.
        if given.contains(' ') {
            let has_it = given.contains(path);
            return Merged::Agrees(if has_it { given.into() } else { format!("{path}:{given}") });
        }
        let others = given.split(SEPARATORS).filter(|it| !it.is_empty());
        let others = others.filter(|it| !it.ends_with(plugins::LAYER));
        Merged::Agrees(others.chain([path]).collect::<Vec<_>>().join(":"))
    })
}
