//! The one definition of each setting, for the builder, the environment and the docs.

mod values;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::time::Duration;

use nearwire_fallback::Rungs;

use crate::{Error, Result};
pub use values::size;
use values::{Parsed, count, rungs, size_or_auto, switch, time};

const PREFIX: &str = "NEARWIRE_";

/// One setting. It is given as the variable [`name`](Self::name), or to
/// [`Builder::set`](crate::Builder::set), which wins.
#[derive(Debug)]
pub struct Setting {
    name: &'static str,
    default: &'static str,
    about: &'static str,
    apply: fn(&mut Settings, &OsStr) -> Parsed<()>,
}

impl Setting {
    /// Every setting.
    pub fn all() -> &'static [Self] {
        ALL
    }

    /// The name of its variable.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its value when it is not set.
    pub fn default_value(&self) -> &'static str {
        self.default
    }

    /// What it does.
    pub fn about(&self) -> &'static str {
        self.about
    }

    fn set(&self, settings: &mut Settings, value: &OsStr) -> Result<()> {
        (self.apply)(settings, value)
            .map_err(|why| Error::invalid(format!("{}={value:?} {why}", self.name)))
    }
}

macro_rules! settings {
    ($($field:ident: $type:ty = $name:literal, $default:literal, $parse:expr, $about:literal;)*) => {
        #[derive(Clone, Debug)]
        pub(crate) struct Settings {
            $(pub $field: $type,)*
        }

        const ALL: &[Setting] = &[$(Setting {
            name: $name,
            default: $default,
            about: $about,
            apply: |settings, value| $parse(value).map(|value| settings.$field = value),
        },)*];

        impl Settings {
            fn defaults() -> Parsed<Self> {
                Ok(Self { $($field: $parse(OsStr::new($default))?,)* })
            }
        }
    };
}

fn text<T>(parse: fn(&str) -> Parsed<T>) -> impl Fn(&OsStr) -> Parsed<T> {
    move |value| parse(&value.to_string_lossy())
}

fn path(value: &OsStr) -> Parsed<Option<PathBuf>> {
    Ok((!value.is_empty()).then(|| value.into()))
}

settings! {
    rungs: Rungs = "NEARWIRE_RUNGS", "all", text(rungs),
        "The rungs that may be used. `-kernel-copy,-gpu-ipc` switches those off; once a name has \
         no minus, only such names are kept. `staged` is always on.";
    eager_limit: u64 = "NEARWIRE_EAGER_LIMIT", "256KiB", text(size),
        "The longest host message that is sent without waiting for its receive. It is 256KiB at \
         most, and 16KiB from the shared heap. Past 64KiB, staging buffers must be free for it.";
    unexpected_limit: u64 = "NEARWIRE_UNEXPECTED_LIMIT", "64MiB", text(size),
        "The memory for messages that no receive has matched yet, overhead included. Past it, \
         senders wait for their receives.";
    kernel_copy_min: Option<u64> = "NEARWIRE_KERNEL_COPY_MIN", "auto", text(size_or_auto),
        "The shortest message that goes by `kernel-copy`. With `auto`, each pair of ranks takes \
         what it measures to be faster.";
    kernel_copy_push: bool = "NEARWIRE_KERNEL_COPY_PUSH", "on", text(switch),
        "Off makes `kernel-copy` pull-only: this rank neither writes into a peer nor is written \
         into.";
    gpu_ipc_limit: u64 = "NEARWIRE_GPU_IPC_LIMIT", "unlimited", text(size),
        "The longest message that goes by `gpu-ipc` or `gpu-bounce`.";
    gpu_bounce_min: u64 = "NEARWIRE_GPU_BOUNCE_MIN", "6MiB", text(size),
        "The shortest message that goes by `gpu-bounce`. For managed memory, and where \
         processes do not take turns on the GPU, as under MPS, more than 256KiB counts as 256KiB.";
    gpu_cache: bool = "NEARWIRE_GPU_CACHE", "on", text(switch),
        "Off closes each peer's GPU handle before its message is acknowledged.";
    gpu_cache_entries: u64 = "NEARWIRE_GPU_CACHE_ENTRIES", "1024", text(count),
        "The most GPU allocations of peers that this process keeps open.";
    gpu_cache_bytes: u64 = "NEARWIRE_GPU_CACHE_BYTES", "16GiB", text(size),
        "The most GPU memory of peers that this process keeps open.";
    gpu_ready: bool = "NEARWIRE_GPU_READY", "off", text(switch),
        "On states that every GPU buffer is ready unless its stream is named, for programs whose \
         kernels spin until a message lands. Peers' memory then stays open until this rank releases \
         some or closes.";
    spin: Duration = "NEARWIRE_SPIN", "1ms", text(time),
        "How long a waiting rank spins and yields before it sleeps. While its waits outlast that, \
         it spins less and less.";
    progress_thread: bool = "NEARWIRE_PROGRESS_THREAD", "off", text(switch),
        "Gives each endpoint a thread that finishes transfers while the caller computes. Every call \
         then takes a lock. A `Link`, and so the Open MPI plug-in, refuses to open with it.";
    linger: Duration = "NEARWIRE_LINGER", "30s", text(time),
        "How long closing waits for pending sends whose peers may still receive them.";
    join_timeout: Duration = "NEARWIRE_JOIN_TIMEOUT", "60s", text(time),
        "How long joining or connecting waits for the other side.";
    dir: Option<PathBuf> = "NEARWIRE_DIR", "", path,
        "A folder for the sockets, for ranks in different network namespaces. Unset, \
         sockets are abstract and leave no file.";
    stats: bool = "NEARWIRE_STATS", "off", text(switch),
        "Prints each endpoint's counters and refusals to standard error as it closes, on one line.";
    trace: bool = "NEARWIRE_TRACE", "off", text(switch),
        "Prints each decision of the ladder, each refusal and each lost peer to standard error.";
}

impl Settings {
    /// The defaults, then the variables that are set and not empty, then `chosen`.
    pub fn read(chosen: &[(String, std::ffi::OsString)]) -> Result<Self> {
        let mut settings = Self::defaults().map_err(Error::invalid)?;
        for setting in ALL {
            if let Some(value) = std::env::var_os(setting.name).filter(|value| !value.is_empty()) {
                setting.set(&mut settings, &value)?;
            }
        }
        for (name, value) in chosen {
            let wanted = name.trim().to_uppercase().replace(['-', ' '], "_");
            let wanted = wanted.strip_prefix(PREFIX).unwrap_or(&wanted);
            let setting = ALL.iter().find(|setting| setting.name[PREFIX.len()..] == *wanted);
            let setting = setting.ok_or_else(|| {
                let names: Vec<_> = ALL.iter().map(|setting| setting.name).collect();
                let advice =
                    match names.iter().filter(|it| it.contains(wanted)).collect::<Vec<_>>()[..] {
                        [near] => format!("{:?} is one", near[PREFIX.len()..].to_lowercase()),
                        _ => format!("there are {}", names.join(", ")),
                    };
                Error::invalid(format!("{name:?} is not a setting; {advice}"))
            })?;
            setting.set(&mut settings, value)?;
        }
        Ok(settings)
    }
}
