//! The values in which Open MPI's `mpi.h` and MPICH's differ.

use std::sync::OnceLock;

use nearwire_groups::{Op, Type};

use crate::symbols::{ask, find, mpi};

/// Both have these.
pub const SUCCESS: i32 = 0;
pub const UNDEFINED: i32 = -32766;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// With its major version.
    OpenMpi(u8),
    /// And those that are made from it, but for Intel's.
    Mpich,
    Intel,
}

/// Room for either's `MPI_Status`.
pub type Status = [u64; 3];

/// The classes of predefined datatypes, by the reductions that the standard gives them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    CInteger,
    FortranInteger,
    Float,
    Complex,
    Bool,
    Byte,
    /// A value and an index, with the type of the value.
    Pair(Type),
}

/// Defines `Abi` from rows of `name: type = Open MPI's value, MPICH's value;`.
macro_rules! values {
    ($($name:ident: $type:ty = $open_mpi:expr, $mpich:expr;)*) => {
        #[derive(Debug)]
        pub struct Abi {
            pub family: Family,
            ops: [usize; OPS.len()],
            $(pub $name: $type,)*
        }

        impl Abi {
            /// Whether each of Open MPI's variables has been found.
            fn is_whole(&self) -> bool {
                let handles = [self.world, self.comm_null, self.datatype_null, self.request_null];
                let more = [self.info_null, self.errors_return, self.byte];
                handles.iter().chain(&more).chain(&self.ops).all(|it| *it != 0)
            }

            fn of(family: Family) -> Self {
                match family {
                    Family::OpenMpi(_) => {
                        let ops = OPS.map(|(name, _)| find(&format!("ompi_mpi_op_{name}")));
                        Self { family, ops, $($name: $open_mpi,)* }
                    }
                    _ => {
                        let ops = std::array::from_fn(|index| 0x5800_0001 + index);
                        Self { family, ops, $($name: $mpich,)* }
                    }
                }
            }
        }
    };
}

values! {
    handle_mask: usize = usize::MAX, 0xffff_ffff;
    world: usize = find("ompi_mpi_comm_world"), 0x4400_0000;
    comm_null: usize = find("ompi_mpi_comm_null"), 0x0400_0000;
    datatype_null: usize = find("ompi_mpi_datatype_null"), 0x0c00_0000;
    request_null: usize = find("ompi_request_null"), 0x2c00_0000;
    info_null: usize = find("ompi_mpi_info_null"), 0x1c00_0000;
    errors_return: usize = find("ompi_mpi_errors_return"), 0x5400_0001;
    byte: usize = find("ompi_mpi_byte"), 0x4c00_010d;
    in_place: usize = 1, usize::MAX;
    status_ignore: usize = 0, 1;
    status_bytes: usize = 24, 20;
    status_error_at: usize = 8, 16;
    any_source: i32 = -1, -2;
    proc_null: i32 = -2, -1;
    root: i32 = -4, -3;
    cartesian: i32 = 1, 2;
    graph: i32 = 2, 1;
    distributed_graph: i32 = 3, 3;
    first_combiner: i32 = 0, 1;
    order_c: i64 = 0, 56;
    distribute_block: i64 = 0, 121;
    distribute_none: i64 = 2, 123;
    default_darg: i64 = -1, -49767;
    err_buffer: i32 = 1, 1;
    err_count: i32 = 2, 2;
    err_truncate: i32 = 15, 14;
    err_other: i32 = 16, 15;
    err_in_status: i32 = 18, 17;
    err_pending: i32 = 19, 18;
    err_no_mem: i32 = 39, 34;
    err_unsupported: i32 = 52, 44;
}

/// In the order of MPICH's handles.
const OPS: [(&str, Op); 12] = [
    ("max", Op::Max),
    ("min", Op::Min),
    ("sum", Op::Sum),
    ("prod", Op::Product),
    ("land", Op::LogicalAnd),
    ("band", Op::And),
    ("lor", Op::LogicalOr),
    ("bor", Op::Or),
    ("lxor", Op::LogicalXor),
    ("bxor", Op::Xor),
    ("minloc", Op::MinLocation),
    ("maxloc", Op::MaxLocation),
];

/// Predefined datatypes, as Open MPI names them and MPICH numbers them.
type Handles = &'static [(&'static str, u32)];

/// By class, and by whether they have signs.
#[rustfmt::skip]
const ELEMENTS: &[(Class, bool, Handles)] = &[
    (Class::CInteger, true, &[
        ("signed_char", 0x4c00_0118), ("short", 0x4c00_0203), ("int", 0x4c00_0405),
        ("long", 0x4c00_0807), ("long_long_int", 0x4c00_0809), ("int8_t", 0x4c00_0137),
        ("int16_t", 0x4c00_0238), ("int32_t", 0x4c00_0439), ("int64_t", 0x4c00_083a),
    ]),
    (Class::CInteger, false, &[
        ("unsigned_char", 0x4c00_0102), ("unsigned_short", 0x4c00_0204), ("unsigned", 0x4c00_0406),
        ("unsigned_long", 0x4c00_0808), ("unsigned_long_long", 0x4c00_0819), ("uint8_t", 0x4c00_013b),
        ("uint16_t", 0x4c00_023c), ("uint32_t", 0x4c00_043d), ("uint64_t", 0x4c00_083e),
    ]),
    (Class::FortranInteger, true, &[
        ("integer", 0x4c00_041b), ("integer1", 0x4c00_012d), ("integer2", 0x4c00_022f),
        ("integer4", 0x4c00_0430), ("integer8", 0x4c00_0831), ("aint", 0x4c00_0843),
        ("offset", 0x4c00_0844), ("count", 0x4c00_0845),
    ]),
    (Class::Float, true, &[
        ("float", 0x4c00_040a), ("double", 0x4c00_080b), ("real", 0x4c00_041c),
        ("dblprec", 0x4c00_081f), ("real4", 0x4c00_0427), ("real8", 0x4c00_0829),
    ]),
    (Class::Complex, true, &[
        ("c_float_complex", 0x4c00_0840), ("c_double_complex", 0x4c00_1041), ("cplex", 0x4c00_081e),
        ("dblcplex", 0x4c00_1022), ("complex8", 0x4c00_0828), ("complex16", 0x4c00_102a),
        ("cxx_cplex", 0x4c00_0834), ("cxx_dblcplex", 0x4c00_1035),
    ]),
    (Class::Bool, false, &[("c_bool", 0x4c00_013f), ("cxx_bool", 0x4c00_0133)]),
    (Class::Byte, false, &[("byte", 0x4c00_010d)]),
    (Class::Pair(Type::F32), true, &[("float_int", 0x8c00_0000)]),
    (Class::Pair(Type::F64), true, &[("double_int", 0x8c00_0001)]),
    (Class::Pair(Type::I64), true, &[("long_int", 0x8c00_0002)]),
    (Class::Pair(Type::I32), true, &[("2int", 0x4c00_0816), ("2integer", 0x4c00_0820)]),
];

impl Class {
    pub fn allows(self, op: Op) -> bool {
        use Class::*;
        match op {
            Op::Sum | Op::Product => matches!(self, CInteger | FortranInteger | Float | Complex),
            Op::Min | Op::Max => matches!(self, CInteger | FortranInteger | Float),
            Op::And | Op::Or | Op::Xor => matches!(self, CInteger | FortranInteger | Byte),
            Op::MinLocation | Op::MaxLocation => matches!(self, Pair(_)),
            _ => matches!(self, CInteger | Bool),
        }
    }

    fn element(self, is_signed: bool, size: usize) -> Option<Type> {
        let types: &[Type] = match self {
            Self::Pair(value) => return Some(value),
            Self::Float => &[Type::F32, Type::F64],
            Self::Complex => &[Type::Complex64, Type::Complex128],
            _ if is_signed => &[Type::I8, Type::I16, Type::I32, Type::I64],
            _ => &[Type::U8, Type::U16, Type::U32, Type::U64],
        };
        types.iter().copied().find(|it| it.size() == size)
    }
}

impl Abi {
    /// That of the MPI in this process, or else its name.
    pub fn get() -> Result<&'static Self, &'static str> {
        static FOUND: OnceLock<Result<Abi, String>> = OnceLock::new();
        let whole = |abi: Self| {
            abi.is_whole().then_some(abi).ok_or("an Open MPI that hides its variables".into())
        };
        FOUND
            .get_or_init(|| family().map(Self::of).and_then(whole))
            .as_ref()
            .map_err(String::as_str)
    }

    #[inline]
    pub fn op(&self, handle: usize) -> Option<Op> {
        self.ops.iter().position(|it| *it == handle).map(|index| OPS[index].1)
    }

    /// What a predefined datatype of this size is to a reduction.
    pub fn element(&self, handle: usize, size: usize) -> Option<(Class, Type)> {
        let is_it = |(name, number): &(&str, u32)| match self.family {
            Family::OpenMpi(_) => find(&format!("ompi_mpi_{name}")) == handle,
            _ => *number as usize == handle,
        };
        let &(class, is_signed, _) = ELEMENTS.iter().find(|it| it.2.iter().any(is_it))?;
        Some((class, class.element(is_signed, size)?))
    }

    /// Whether a handle may be of the same sort as this null handle, and is not null itself.
    pub fn is_like(&self, handle: usize, null: usize) -> bool {
        match self.family {
            Family::OpenMpi(_) => handle != 0 && handle != null,
            // Its top two bits say where the object is kept, and the next four what it is.
            _ => handle >> 30 != 0 && handle & 0x3c00_0000 == null,
        }
    }

    /// The bytes of a status's message.
    pub fn received(&self, status: usize) -> usize {
        ask!(Get_elements_x(status, self.byte) -> isize).max(0) as usize
    }
}

fn family() -> Result<Family, String> {
    if find("PMPI_Get_library_version") == 0 {
        return Err("an MPI without MPI-3's profiling interface".into());
    }
    // The standard's own interface has a version, and other values.
    let mut versions = [-1_i32; 2];
    if find("PMPI_Abi_get_version") != 0 {
        mpi!(Abi_get_version(&raw mut versions[0], &raw mut versions[1]));
    }
    let mut text = vec![0_u8; 1 << 14];
    ask!(Get_library_version(text.as_mut_ptr()) -> i32);
    let text = String::from_utf8_lossy(&text);
    let name = text.split(['\n', '\0', ',']).next().unwrap_or_default();
    let has = |part| name.contains(part);
    match () {
        () if versions[0] > 0 => Err(format!("the standard ABI of {name}")),
        () if has("Open MPI v4.") => Ok(Family::OpenMpi(4)),
        () if has("Open MPI v5.") => Ok(Family::OpenMpi(5)),
        () if has("Intel(R) MPI") => Ok(Family::Intel),
        () if has("MPICH") || has("MVAPICH") => Ok(Family::Mpich),
        () => Err(name.into()),
    }
}
