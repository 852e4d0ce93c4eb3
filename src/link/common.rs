//! The methods that a link and both kinds of endpoint have.

use super::Core;
use crate::Address;

/// What can be told without the link's core, and so also in a forked child.
#[derive(Clone, Copy)]
pub struct Identity {
    pub rank: usize,
    pub size: usize,
    pub address: Address,
}

impl Identity {
    pub fn of(Core { env, .. }: &Core) -> Self {
        Self { rank: env.rank, size: env.size, address: Address::new(env.port.address()) }
    }

    pub fn debug(&self, name: &str, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct(name)
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}

/// For a type with the field `identity` and the method `with_core`.
macro_rules! common_methods {
    () => {
        /// Its number in its job, which is also the peer number that reaches itself.
        pub fn rank(&self) -> usize {
            self.identity.rank
        }

        /// The number of ranks in its job; 1 if it is in none.
        pub fn size(&self) -> usize {
            self.identity.size
        }

        /// What another endpoint needs to connect to this one.
        pub fn address(&self) -> $crate::Address {
            self.identity.address
        }

        /// Allocates `len` zeroed values in the shared heap, in whole pages. This costs system calls
        /// and page faults, so keep a buffer for many messages.
        ///
        /// ```
        /// let endpoint = nearwire::Endpoint::open()?;
        /// let mut samples = endpoint.alloc::<f32>(1 << 20)?;
        /// samples.fill(0.5);
        /// # Ok::<(), nearwire::Error>(())
        /// ```
        pub fn alloc<T: $crate::Pod>(&self, len: usize) -> Result<$crate::HostBuffer<T>> {
            self.with_core(|_| ()).and_then(|()| $crate::HostBuffer::new(len))
        }

        /// Allocates memory on the GPU with this ordinal, of the kind that takes the best rung. The
        /// application must have initialised its driver.
        pub fn alloc_device(&self, gpu: u32, len: usize) -> Result<$crate::DeviceBuffer> {
            self.with_core(|core| core.gpu.alloc_device(gpu, len))?
        }

        /// Makes what `cudaMallocAsync` allocates on this GPU from now on exportable, so that it goes
        /// by `gpu-ipc`. It replaces the device's current pool, for the whole process.
        pub fn make_pool_exportable(&self, gpu: u32) -> Result<()> {
            self.with_core(|core| core.gpu.make_pool_exportable(gpu))?
        }

        /// Has peers close what they keep open of the GPU allocation at `ptr`, without waiting for their
        /// leases to end. Once [`RawBuffer::ready`](crate::RawBuffer::ready) has been used, this is also the call in which this
        /// process closes all that it keeps open of theirs, and so it waits for running kernels.
        pub fn release_device(&self, ptr: *const std::ffi::c_void) -> Result<()> {
            self.with_core(|core| core.gpu.release_device(ptr as u64, &core.env))
        }

        /// Whether a buffer is ordinary host memory, which no GPU driver knows; pinned and managed
        /// memory are not. It may then be stated as [`RawBuffer::host`](crate::RawBuffer::host), which saves asking again.
        #[inline]
        pub fn is_host_memory(&self, buffer: RawBuffer) -> Result<bool> {
            self.with_core(move |core| core.gpu.is_host_memory(&buffer))
        }

        /// The ordinal of the GPU that has a buffer, if the CPU may not touch it. It may touch pinned
        /// and managed memory.
        pub fn gpu_of(&self, buffer: RawBuffer) -> Result<Option<u32>> {
            self.with_core(move |core| core.gpu.gpu_of(&buffer))?
        }

        /// Says which GPU drivers this process has, or what is missing.
        pub fn describe_gpus(&self) -> Result<String> {
            self.with_core(|core| core.gpu.driver().describe())
        }

        /// What it has carried, and what was refused.
        pub fn counters(&self) -> Result<$crate::Counters> {
            self.with_core(|core| core.env.counters.clone())
        }
    };
}
pub(crate) use common_methods;
