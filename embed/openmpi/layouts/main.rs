//! Prints C that compiles only if `abi.rs` agrees with the headers of Open MPI 4.1 or 5.0.
//! `scripts/check-layouts` builds and runs it.
#![allow(dead_code)]

#[path = "../src/abi.rs"]
mod abi;

use std::mem::offset_of;

use abi::*;

fn equal(theirs: &str, ours: impl std::fmt::Display) {
    println!("_Static_assert(({theirs}) == {ours}, \"{theirs} is not {ours}\");");
}

fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// Each field's offset and size. Their name is ours behind a prefix, unless it is given.
macro_rules! fields {
    ($ours:ty, $theirs:literal, $prefix:literal: $($field:ident $(= $name:literal)?),+) => {$(
        let name = [concat!($prefix, stringify!($field)) $(, $name)?];
        let name = name[name.len() - 1];
        equal(&format!("offsetof({}, {name})", $theirs), offset_of!($ours, $field));
        equal(&format!("sizeof((({} *)0)->{name})", $theirs), size_of_field(|it: &$ours| &it.$field));
    )+};
}

macro_rules! constants {
    ($prefix:literal: $($ours:ident $(= $name:literal)?),+) => {$(
        let name = [concat!($prefix, stringify!($ours)) $(, $name)?];
        equal(name[name.len() - 1], $ours);
    )+};
}

fn main() {
    for header in
        ["opal_config", "opal/mca/btl/btl", "opal/datatype/opal_convertor", "opal/util/proc"]
    {
        println!("#include \"{header}.h\"");
    }
    println!("#include <stddef.h>\n#include \"opal/mca/dl/base/base.h\"");
    println!("#include \"opal/mca/btl/base/base.h\"");
    classes();
    component();
    module();
    numbers();
    println!("#if OPAL_MAJOR_VERSION == 4\n#include \"opal/mca/pmix/pmix.h\"");
    only_4();
    println!("#else\n#include \"opal/mca/pmix/pmix-internal.h\"");
    only_5();
    println!("#endif");
}

fn classes() {
    fields!(Class, "opal_class_t", "": name = "cls_name", parent = "cls_parent",
        destructors = "cls_destruct_array", size = "cls_sizeof");
    fields!(ListItem, "opal_list_item_t", "": class = "super.obj_class", next = "opal_list_next");
    fields!(List, "opal_list_t", "opal_list_": sentinel);
    fields!(Selected, "mca_btl_base_selected_module_t", "btl_": component, module);
    fields!(Name, "opal_process_name_t", "": job = "jobid", rank = "vpid");
    fields!(Proc, "opal_proc_t", "proc_": name, locality = "proc_flags");
    fields!(Datatype, "opal_datatype_t", "": true_lb);
    fields!(Convertor, "opal_convertor_t", "":
        flags, datatype = "pDesc", base = "pBaseBuf", converted = "bConverted");
    fields!(Segment, "mca_btl_base_segment_t", "seg_": address = "seg_addr", len);
    fields!(Descriptor, "mca_btl_base_descriptor_t", "des_":
        segments, segment_count, callback = "des_cbfunc", callback_data = "des_cbdata", context,
        flags, order = "order");
    fields!(Trigger, "mca_btl_active_message_callback_t", "": function = "cbfunc", data = "cbdata");
    equal("sizeof(opal_list_item_t)", size_of::<ListItem>());
    equal("sizeof(mca_btl_base_segment_t)", size_of::<Segment>());
    equal("sizeof(mca_btl_base_descriptor_t)", size_of::<Descriptor>());
    equal("sizeof(mca_btl_active_message_callback_t)", size_of::<Trigger>());
    let [plain, wide] = CONVERTOR_SIZES;
    let size = format!("(OPAL_MAJOR_VERSION == 4 && !OPAL_CUDA_SUPPORT ? {plain} : {wide})");
    equal("sizeof(opal_convertor_t)", size);
}

fn component() {
    let places = [
        ("mca_major_version", offset_of!(BaseComponent, mca_version)),
        ("mca_project_major_version", offset_of!(BaseComponent, project_version)),
        ("mca_type_major_version", offset_of!(BaseComponent, framework_version)),
        ("mca_component_major_version", offset_of!(BaseComponent, version)),
    ];
    for (name, offset) in places {
        equal(&format!("offsetof(mca_base_component_t, {name})"), offset);
    }
    equal("offsetof(opal_dl_base_component_t, base_version)", 0);
    fields!(BaseComponent, "mca_base_component_t", "":
        project = "mca_project_name", framework = "mca_type_name", name = "mca_component_name",
        open = "mca_open_component", close = "mca_close_component", query = "mca_query_component",
        register = "mca_register_component_params");
    fields!(Component, "mca_btl_base_component_t", "btl_": base = "btl_version", data, init, progress);
    equal("sizeof(mca_btl_base_component_t)", size_of::<Component>());
}

fn module() {
    fields!(Module, "mca_btl_base_module_t", "btl_":
        component, eager_limit, rndv_eager_limit, max_send_size, rdma_pipeline_send_length,
        rdma_pipeline_frag_size, min_rdma_pipeline_size, exclusivity, latency, bandwidth, flags,
        atomic_flags, registration_handle_size, get_limit, get_alignment, put_limit, put_alignment,
        get_local_registration_threshold, put_local_registration_threshold, add_procs, del_procs,
        register, finalize, alloc, free, prepare_src, send, sendi, put, get, dump, atomic_op,
        atomic_fop, atomic_cswap, register_mem, deregister_mem, mpool, register_error);
    equal(&format!("sizeof(mca_btl_base_module_t) <= {}", size_of::<Module>()), 1);
}

fn numbers() {
    constants!("OPAL_": SUCCESS, ERROR, ERR_OUT_OF_RESOURCE, ERR_BAD_PARAM, ERR_UNREACH,
        ERR_NOT_AVAILABLE, ERR_NOT_SUPPORTED, PROC_ON_NODE);
    constants!("": CONVERTOR_NO_OP);
    constants!("MCA_BTL_": FLAGS_SEND, FLAGS_RDMA, FLAGS_ATOMIC_FOPS, EXCLUSIVITY_HIGH,
        ERROR_FLAGS_FATAL, NO_ORDER, TAG_MAX, REG_HANDLE_MAX_SIZE,
        DES_BTL_OWNERSHIP = "MCA_BTL_DES_FLAGS_BTL_OWNERSHIP",
        DES_ALWAYS_CALLBACK = "MCA_BTL_DES_SEND_ALWAYS_CALLBACK",
        REG_LOCAL_WRITE = "MCA_BTL_REG_FLAG_LOCAL_WRITE",
        REG_REMOTE_READ = "MCA_BTL_REG_FLAG_REMOTE_READ",
        REG_REMOTE_WRITE = "MCA_BTL_REG_FLAG_REMOTE_WRITE",
        REG_REMOTE_ATOMIC = "MCA_BTL_REG_FLAG_REMOTE_ATOMIC",
        ATOMIC_ADD, ATOMIC_AND, ATOMIC_OR, ATOMIC_XOR, ATOMIC_LAND, ATOMIC_LOR, ATOMIC_LXOR,
        ATOMIC_SWAP, ATOMIC_MIN, ATOMIC_MAX, ATOMIC_FLAG_32BIT);
    let supported = "ADD AND OR XOR LAND LOR LXOR SWAP MIN MAX 32BIT CSWAP GLOB".split(' ');
    let supported: Vec<_> = supported.map(|it| format!("MCA_BTL_ATOMIC_SUPPORTS_{it}")).collect();
    equal(&supported.join(" | "), ATOMIC_SUPPORT);
}

fn only_4() {
    constants!("": OPAL_BYTE_OBJECT, SCOPE_LOCAL = "OPAL_PMIX_LOCAL",
        CONVERTOR_ON_DEVICE = "CONVERTOR_CUDA | CONVERTOR_CUDA_UNIFIED");
    fields!(OpalValue, "opal_value_t", "":
        item = "super", key, kind = "type", len = "data.bo.size", bytes = "data.bo.bytes");
    fields!(PmixTable, "opal_pmix_base_module_t", "": put, get);
    equal("sizeof(opal_value_t)", size_of::<OpalValue>());
}

fn only_5() {
    constants!("": PMIX_BYTE_OBJECT, SCOPE_LOCAL = "PMIX_LOCAL",
        FLAGS_ACCELERATOR_GET = "MCA_BTL_FLAGS_ACCELERATOR_GET",
        CONVERTOR_ON_DEVICE = "CONVERTOR_ACCELERATOR | CONVERTOR_ACCELERATOR_UNIFIED");
    fields!(ReceiveDescriptor, "mca_btl_base_receive_descriptor_t", "des_":
        endpoint = "endpoint", segments, segment_count, tag = "tag", data = "cbdata");
    fields!(PmixValue, "pmix_value_t", "":
        kind = "type", bytes = "data.bo.bytes", len = "data.bo.size");
    fields!(PmixProc, "pmix_proc_t", "": namespace = "nspace", rank);
    equal("sizeof(pmix_value_t)", size_of::<PmixValue>());
    println!("#if OPAL_CUDA_GDR_SUPPORT");
    fields!(Module, "mca_btl_base_module_t", "btl_": accelerator_eager_limit);
    println!("#endif");
}
