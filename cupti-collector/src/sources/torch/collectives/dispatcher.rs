//! The part of libtorch's dispatcher that is used, as seen from C. Nothing here returns an object by value, so it holds
//! on every 64-bit processor.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::sources::torch::abi::Value;

/// `c10::OperatorHandle`. Its first word points to the operator's `OperatorEntry`.
#[repr(C)]
pub(super) struct OperatorHandle {
    pub entry: *const c_void,
}

/// `std::vector<c10::IValue>`, whose last values are an operator's arguments.
#[repr(C)]
pub(super) struct Stack {
    pub begin: *const Value,
    pub end: *const Value,
}

/// It takes its own state, the operator, the dispatch keys and the stack. An operator that fails throws through it.
pub(super) type BoxedKernel = unsafe extern "C-unwind" fn(*const c_void, *const OperatorHandle, u64, *mut Stack);

/// The beginning of `c10::KernelFunction`. The rest differs between versions, and is null for a boxed kernel.
#[repr(C)]
pub(super) struct KernelFunction {
    state: *const c_void,
    pub boxed: Option<BoxedKernel>,
}

/// One call of an operator.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub operator: *const OperatorHandle,
    pub keys: u64,
    pub stack: *mut Stack,
}

/// How this torch numbers its dispatch keys, which changes between versions.
#[derive(Clone, Debug)]
pub struct DispatchKeys {
    /// The key that our kernels have.
    pub backend_select: u16,
    /// A key that no call has. The kernels that describe a group are kept under it.
    pub unused: u16,
    /// The bits of a set that are dispatched after our key.
    pub later: u64,
    /// How many of the lowest bits stand for backends. The others stand for kinds of tensor.
    pub backend_bits: u32,
    /// By the length in bits of a set's kinds, and then by that of its backends.
    pub routes: Vec<Vec<Route>>,
}

/// Where a call goes after our kernel.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub key: u16,
    pub is_on_gpu: bool,
    pub is_dense: bool,
    /// It is only being traced.
    pub is_meta: bool,
}

impl DispatchKeys {
    #[inline]
    pub(super) fn route(&self, keys: u64) -> Route {
        let bit_length = |bits: u64| (u64::BITS - bits.leading_zeros()) as usize;
        let later = keys & self.later;
        self.routes[bit_length(later >> self.backend_bits)][bit_length(later & ((1 << self.backend_bits) - 1))]
    }

    /// Whether [`Self::route`] has an answer for every set.
    pub(super) fn is_complete(&self) -> bool {
        let kinds = (u64::BITS - self.later.leading_zeros()).saturating_sub(self.backend_bits) as usize;
        self.backend_bits < u64::BITS
            && self.routes.len() > kinds
            && self.routes.iter().all(|backends| backends.len() > self.backend_bits as usize)
    }
}

pub(super) struct Dispatcher {
    instance: usize,
    new_library: unsafe extern "C" fn(*const c_char, *const c_char, *const c_char, u32, *mut usize) -> c_int,
    delete_library: unsafe extern "C" fn(usize) -> c_int,
    /// Its arguments are the place, the kernel, the two words of an empty optional signature, and the schema.
    new_function: unsafe extern "C" fn(*mut c_void, *mut c_void, usize, usize, *mut usize),
    drop_function: unsafe extern "C" fn(*mut c_void),
    register: unsafe extern "C" fn(usize, *const c_char, *mut c_void, c_int),
    kernel_at: unsafe extern "C" fn(*const c_void, usize, u16) -> *const KernelFunction,
    report_missing_kernel: unsafe extern "C-unwind" fn(*const c_void, u16),
}

/// A `torch::Library`, whose kernels stay registered until it is given to [`Dispatcher::unregister`].
pub(super) struct Registration(pub usize);

impl Dispatcher {
    /// torch must have been imported.
    pub(super) fn get() -> Result<&'static Self, String> {
        static DISPATCHER: OnceLock<Result<Dispatcher, String>> = OnceLock::new();
        let load = || Self::load().map_err(|error| format!("this torch's dispatcher is not known: {error}"));
        DISPATCHER.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self, libloading::Error> {
        const NEW_FUNCTION: &str = "_ZN5torch11CppFunctionC1EN3c1014KernelFunctionESt8optionalINS1_4impl12CppSignatureEE\
                                    St10unique_ptrINS1_14FunctionSchemaESt14default_deleteIS8_EE";
        const KERNEL_AT: &str =
            "_ZNK3c104impl13OperatorEntry25computeDispatchTableEntryERKNS_10DispatcherENS_11DispatchKeyE";
        // SAFETY: RTLD_NOLOAD runs no initialiser. A mangled name spells out its arguments, and the others are of
        // PyTorch's stable C interface. The handle is never closed, so the functions stay mapped.
        unsafe {
            let library = Library::open(Some("libtorch_cpu.so"), RTLD_LAZY | libc::RTLD_NOLOAD)?;
            let library = std::mem::ManuallyDrop::new(library);
            Ok(Self {
                instance: library.get::<unsafe extern "C" fn() -> usize>("_ZN3c1010Dispatcher13realSingletonEv")?(),
                new_library: *library.get("aoti_torch_library_init_impl")?,
                delete_library: *library.get("aoti_torch_delete_library_object")?,
                new_function: *library.get(NEW_FUNCTION)?,
                drop_function: *library.get("_ZN5torch11CppFunctionD1Ev")?,
                register: *library.get("_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE")?,
                kernel_at: *library.get(KERNEL_AT)?,
                report_missing_kernel: *library.get("_ZNK3c104impl13OperatorEntry11reportErrorENS_11DispatchKeyE")?,
            })
        }
    }

    /// Puts each kernel in front of the backends' kernels of its operator. An operator's name is an identifier.
    pub(super) fn register<'a>(
        &self,
        namespace: &CStr,
        kernels: impl Iterator<Item = (&'a CStr, BoxedKernel)>,
    ) -> Result<Registration, String> {
        const REGISTER: c_int = 0;
        let mut library = 0;
        // SAFETY: all three are C strings, and the one that torch keeps is static.
        if unsafe {
            (self.new_library)(namespace.as_ptr(), c"BackendSelect".as_ptr(), c"marey".as_ptr(), 1, &mut library)
        } != 0
        {
            return Err("torch refused a library of kernels".to_owned());
        }
        for (name, kernel) in kernels {
            // Both are several times the size of their objects, of about 40 and 120 bytes.
            let mut kernel_function = [0_usize; 32];
            let mut function = [0_usize; 64];
            let function = function.as_mut_ptr().cast();
            kernel_function[1] = kernel as usize;
            // SAFETY: C++ takes the kernel and the null schema by address, and neither owns anything. Registering
            // throws only for a name that does not parse, or a signature or schema that differs, and these kernels have
            // neither.
            unsafe {
                (self.new_function)(function, kernel_function.as_mut_ptr().cast(), 0, 0, &mut 0);
                (self.register)(library, name.as_ptr(), function, REGISTER);
                (self.drop_function)(function);
            }
        }
        Ok(Registration(library))
    }

    pub(super) fn unregister(&self, registration: Registration) {
        // SAFETY: the library is live, and is given up here. Our kernels have no state, so a thread may still be inside
        // one.
        unsafe { (self.delete_library)(registration.0) };
    }

    /// # Safety
    /// The operator must be live, and laid out as [`OperatorHandle`] says.
    pub(super) unsafe fn kernel_at(&self, operator: *const OperatorHandle, key: u16) -> &KernelFunction {
        // SAFETY: the caller's promise. torch gives a reference for every key.
        unsafe { &*(self.kernel_at)((*operator).entry, self.instance, key) }
    }

    /// Calls the operator's kernel for `key`, or throws what torch does if there is none.
    ///
    /// # Safety
    /// The call must be one that a boxed kernel was given, with at most its keys changed.
    pub(super) unsafe fn pass_on(&self, Call { operator, keys, stack }: Call, key: u16) {
        // SAFETY: the caller's promise.
        unsafe {
            let kernel = self.kernel_at(operator, key);
            match kernel.boxed {
                Some(boxed) => boxed(kernel.state, operator, keys, stack),
                None => (self.report_missing_kernel)((*operator).entry, key),
            }
        }
    }
}

impl Call {
    /// # Safety
    /// The stack must hold that many values, and the result must not be used once the call has been passed on.
    pub(super) unsafe fn arguments<'a>(self, count: usize) -> &'a [Value] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts((*self.stack).end.sub(count), count) }
    }
}
