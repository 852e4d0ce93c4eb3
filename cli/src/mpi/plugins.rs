//! Finds a plug-in, and links it under the name that its loader asks for.
//!
//! Every rank runs whatever is in the folder of links, so nobody but the user, root and the owner
//! of this command may be able to change it.

use std::env;
use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::geteuid;

use super::Route;

pub const LAYER: &str = "libnearwire_mpi.so";
const WRITABLE_BY_OTHERS: u32 = 0o022;
const STICKY: u32 = 0o1000;

struct Plugin {
    file: PathBuf,
    loaded_as: &'static str,
    trusted_users: [u32; 3],
}

/// A folder that holds this route's plug-in under its loader's name, and outlives this process.
pub fn folder(route: Route) -> Result<String> {
    folder_of(&Plugin::find(route)?)
}

/// The same for the MPI layer.
pub fn layer_folder() -> Result<String> {
    folder_of(&Plugin::named(LAYER, LAYER)?)
}

fn folder_of(plugin: &Plugin) -> Result<String> {
    // Other machines are likeliest to have the same path beside the plug-in, then in the home.
    let mut refusals = Vec::new();
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let places = [
        Some(Place::Beside),
        cache.map(|cache| Place::Private(cache.join("nearwire"))),
        Some(Place::Private(env::temp_dir().join(format!("nearwire-{}", geteuid().as_raw())))),
    ];
    for place in places.into_iter().flatten() {
        match plugin.link(&place) {
            Ok(folder) => return Ok(folder),
            Err(why) => refusals.push(format!("{why:#}")),
        }
    }
    bail!("found no folder for a link to {}: {}", plugin.file.display(), refusals.join("; "))
}

/// Where this route's plug-in is installed.
pub fn file(route: Route) -> Result<PathBuf> {
    Plugin::find(route).map(|plugin| plugin.file)
}

/// Where the MPI layer is installed.
pub fn layer() -> Result<PathBuf> {
    Plugin::named(LAYER, LAYER).map(|plugin| plugin.file)
}

enum Place {
    /// For every user of this installation.
    Beside,
    Private(PathBuf),
}

impl Plugin {
    fn find(route: Route) -> Result<Self> {
        match route {
            Route::Btl => Self::named("libnearwire_btl.so", "mca_btl_nearwire.so"),
            Route::Ofi => Self::named("libnearwire_fi.so", "libnearwire-fi.so"),
        }
    }

    fn named(name: &str, loaded_as: &'static str) -> Result<Self> {
        let command = env::current_exe().context("cannot find this command's own file")?;
        let beside = command.parent().unwrap_or(&command);
        // Where `scripts/install` puts them, and where the wheel does.
        let [lib, libexec] =
            ["lib", "libexec"].map(|it| beside.with_file_name(it).join("nearwire"));
        let file =
            [beside, &lib, &libexec].map(|it| it.join(name)).into_iter().find(|it| it.is_file());
        let file = file.with_context(|| {
            format!(
                "the plug-in {name} is in neither {}, {} nor {}; `cargo install` leaves it out, \
                 so in nearwire's source run `pip install .`, `scripts/install` or \
                 `cargo build --release`",
                beside.display(),
                lib.display(),
                libexec.display()
            )
        })?;
        let trusted_users = [0, geteuid().as_raw(), fs::metadata(&command)?.uid()];
        ensure!(
            trusted_users.contains(&fs::symlink_metadata(&file)?.uid()),
            "{} belongs to neither you, root nor the owner of this command",
            file.display()
        );
        Ok(Self { file, loaded_as, trusted_users })
    }

    fn link(&self, place: &Place) -> Result<String> {
        let (folder, target) = match place {
            Place::Beside => {
                let folder = self.file.with_file_name("nearwire-mpi");
                if DirBuilder::new().mode(0o755).create(&folder).is_ok() {
                    // Whatever the umask of the first user to come.
                    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
                }
                // Relative, so that the installation can move.
                (folder, Path::new("..").join(self.file.file_name().unwrap_or_default()))
            }
            Place::Private(parent) => (self.private_folder(parent)?, self.file.clone()),
        };
        let link = folder.join(self.loaded_as);
        let made = self.check(&folder, 0).and_then(|()| {
            let text = folder.to_str().filter(|it| !it.contains(':'));
            let text = text.context("a search path cannot hold this name")?;
            or_exists(symlink(&target, &link))?;
            let leads_there = fs::canonicalize(&link)? == fs::canonicalize(&self.file)?;
            ensure!(leads_there, "its {} is another file", self.loaded_as);
            Ok(text.to_owned())
        });
        made.with_context(|| folder.display().to_string())
    }

    /// One for each installation, so that a running job's links never change.
    fn private_folder(&self, parent: &Path) -> Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        self.file.parent().hash(&mut hasher);
        let make = || {
            DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
            // Its real path, since another user's link to it could be turned elsewhere.
            let parent = fs::canonicalize(parent)?;
            parent.ancestors().try_for_each(|above| {
                self.check(above, STICKY).map_err(|why| anyhow!("{}: {why}", above.display()))
            })?;
            let folder = parent.join(format!("mpi-{:016x}", hasher.finish()));
            or_exists(DirBuilder::new().mode(0o700).create(&folder))?;
            anyhow::Ok(folder)
        };
        make().with_context(|| parent.display().to_string())
    }

    /// Fails if others can change the folder, unless its mode has the bit `excuse`.
    fn check(&self, folder: &Path, excuse: u32) -> Result<()> {
        let status = fs::symlink_metadata(folder)?;
        ensure!(status.is_dir(), "it is not a folder");
        ensure!(self.trusted_users.contains(&status.uid()), "it belongs to another user");
        let mode = status.mode();
        ensure!(mode & WRITABLE_BY_OTHERS == 0 || mode & excuse != 0, "others may write to it");
        Ok(())
    }
}

/// An earlier job may have made it, or one that starts at the same time.
fn or_exists(made: io::Result<()>) -> io::Result<()> {
    made.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
