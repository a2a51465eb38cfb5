//! A session's inputs and outputs.

use std::ffi::{CStr, c_void};
use std::fmt;
use std::ptr::{null, null_mut};

use ort::sys::{ONNXTensorElementDataType as Type, OrtTensorTypeAndShapeInfo, OrtValue};

use super::load::Runtime;
use super::load::api::{RawSession, Side, call, make};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::support::text::printable;

const TYPES: [(DType, Type); 13] = [
    (DType::F16, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16),
    (DType::BF16, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16),
    (DType::F32, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT),
    (DType::F64, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE),
    (DType::Bool, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL),
    (DType::U8, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8),
    (DType::I8, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8),
    (DType::U16, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16),
    (DType::I16, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16),
    (DType::U32, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32),
    (DType::I32, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32),
    (DType::U64, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64),
    (DType::I64, Type::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64),
];

/// The type with this number in ONNX.
pub(super) fn dtype_of(number: i32) -> Option<DType> {
    TYPES.iter().find(|(_, known)| *known as i32 == number).map(|&(dtype, _)| dtype)
}

/// One input or output of a model.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its axes. There are none for a scalar, or if the model does not say.
    pub shape: Vec<Axis>,
}

/// The size of one axis of a [`Port`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Axis {
    /// Always this.
    Fixed(usize),
    /// Chosen for each run. The name may be empty.
    Dynamic(String),
}

impl Port {
    pub(super) fn list(session: &RawSession, side: Side) -> Result<Vec<Self>> {
        let (runtime, api) = (session.runtime, session.runtime.api);
        let get_type = match side {
            Side::Inputs => api.SessionGetInputTypeInfo,
            Side::Outputs => api.SessionGetOutputTypeInfo,
        };
        // SAFETY: the session has this port. `tensor` is a part of `info`, which is released once.
        let port = |(number, name)| unsafe {
            let (mut info, mut tensor) = (null_mut(), null());
            runtime.check(get_type(session.raw, number, &mut info))?;
            let port = call!(runtime, CastTypeInfoToTensorInfo(info, &mut tensor))
                .and_then(|()| Self::new(runtime, name, tensor));
            (api.ReleaseTypeInfo)(info);
            port
        };
        session.names(side)?.into_iter().enumerate().map(port).collect()
    }

    /// # Safety
    ///
    /// `tensor` is alive, or null for a port that is no tensor.
    unsafe fn new(
        runtime: Runtime,
        name: String,
        tensor: *const OrtTensorTypeAndShapeInfo,
    ) -> Result<Self> {
        let mut kind = 0i32;
        if !tensor.is_null() {
            // SAFETY: the enum is a C `int`, of which `ort` lacks newer values.
            unsafe { call!(runtime, GetTensorElementType(tensor, (&raw mut kind).cast()))? };
        }
        let dtype = dtype_of(kind).ok_or_else(|| {
            Error::Invalid(format!(
                "a `Session` takes and gives only tensors of plain numbers, and `{}` is none; \
                 export the model without it",
                printable(&name)
            ))
        })?;
        // SAFETY: there is room for all axes, and each gets a string that lives with `tensor`.
        let shape = unsafe {
            let sizes = dimensions(runtime, tensor)?;
            let mut names = vec![null(); sizes.len()];
            call!(runtime, GetSymbolicDimensions(tensor, names.as_mut_ptr(), names.len()))?;
            let dynamic = |name| Axis::Dynamic(CStr::from_ptr(name).to_string_lossy().into());
            let axis = |(size, name)| usize::try_from(size).map_or(dynamic(name), Axis::Fixed);
            sizes.into_iter().zip(names).map(axis).collect()
        };
        Ok(Self { name, dtype, shape })
    }
}

/// # Safety
///
/// `tensor` is alive.
unsafe fn dimensions(
    runtime: Runtime,
    tensor: *const OrtTensorTypeAndShapeInfo,
) -> Result<Vec<i64>> {
    let mut axes = 0;
    // SAFETY: there is room for all axes.
    unsafe {
        call!(runtime, GetDimensionsCount(tensor, &mut axes))?;
        let mut sizes = vec![0; axes];
        call!(runtime, GetDimensions(tensor, sizes.as_mut_ptr(), axes)).map(|()| sizes)
    }
}

/// A Rust type that a [`Tensor`] can hold. For the others, use its bytes.
pub trait Element: bytemuck::Pod {
    /// The same type, as a value.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident),*) => {
        $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })*
    };
}
elements!(f32: F32, f64: F64, u8: U8, i8: I8, u16: U16, i16: I16, u32: U32, i32: I32, u64: U64, i64: I64);

/// A dense tensor in row-major order: a borrowed input, or an output.
pub struct Tensor<'a> {
    dtype: DType,
    shape: Vec<usize>,
    data: Data<'a>,
}

enum Data<'a> {
    Borrowed(&'a [u8]),
    /// In words, to be aligned for any type.
    Copied(Vec<u64>),
    Engine {
        start: *mut u8,
        _value: Value,
    },
}

// SAFETY: an output's memory is the tensor's alone, and the engine frees it from any thread.
unsafe impl Send for Tensor<'_> {}
// SAFETY: shared references only read it.
unsafe impl Sync for Tensor<'_> {}

impl<'a> Tensor<'a> {
    /// Borrows `values`, which must fill the shape.
    pub fn new<T: Element>(shape: &[usize], values: &'a [T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values))
    }

    /// Borrows elements of any type, which must be aligned and fill the shape.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Result<Self> {
        let needed = shape.iter().try_fold(dtype.size(), |len, &size| len.checked_mul(size));
        if needed != Some(bytes.len()) {
            let len = bytes.len();
            return Err(Error::Invalid(format!("{len} bytes are not {shape:?} of {dtype}")));
        }
        if !bytes.is_empty() && !bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            return Err(Error::Invalid(format!("the bytes are not aligned for {dtype}")));
        }
        Ok(Self { dtype, shape: shape.into(), data: Data::Borrowed(bytes) })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Option<&[T]> {
        (self.dtype == T::DTYPE).then(|| bytemuck::try_cast_slice(self.bytes()).unwrap_or_default())
    }

    /// The bytes of its elements.
    pub fn bytes(&self) -> &[u8] {
        let len = self.shape.iter().product::<usize>() * self.dtype.size();
        match &self.data {
            Data::Borrowed(bytes) => bytes,
            Data::Copied(words) => &bytemuck::cast_slice(words)[..len],
            // SAFETY: the value keeps that many bytes alive, and nothing writes to them.
            Data::Engine { start, .. } => unsafe { std::slice::from_raw_parts(*start, len) },
        }
    }

    /// The engine's view of it, which must be dropped first.
    pub(super) fn lend(&self, runtime: Runtime) -> Result<Value> {
        let shape: Vec<i64> = self.shape.iter().map(|&size| size as i64).collect();
        let (_, kind) = TYPES.into_iter().find(|&(dtype, _)| dtype == self.dtype).expect("all are");
        let (bytes, mut value) = (self.bytes(), null_mut());
        // SAFETY: the lengths are those of the slices, and the engine never writes to an input.
        unsafe {
            call!(
                runtime,
                CreateTensorWithDataAsOrtValue(
                    runtime.cpu,
                    bytes.as_ptr().cast_mut().cast(),
                    bytes.len(),
                    shape.as_ptr(),
                    shape.len(),
                    kind,
                    &mut value,
                )
            )?;
            Ok(Value::new(value, runtime))
        }
    }

    /// An output of a run that was given `inputs`, after the `earlier` outputs of that run.
    pub(super) fn output(
        value: Value,
        dtype: DType,
        inputs: &[(&str, Tensor)],
        earlier: &[Tensor],
    ) -> Result<Tensor<'static>> {
        let runtime = value.runtime;
        // SAFETY: the value is alive, and `info` is freed once.
        let (start, shape): (*mut c_void, _) = unsafe {
            let start = make!(runtime, GetTensorMutableData(value.raw))?;
            let info = make!(runtime, GetTensorTypeAndShape(value.raw))?;
            let shape = dimensions(runtime, info);
            (runtime.api.ReleaseTensorTypeAndShapeInfo)(info);
            (start, shape?)
        };
        let shape: Vec<_> = shape.into_iter().map(|size| size as usize).collect();
        if shape.contains(&0) {
            return Ok(Tensor { dtype, shape, data: Data::Copied(Vec::new()) });
        }
        let start = start.cast::<u8>();
        let mut output = Tensor { dtype, shape, data: Data::Engine { start, _value: value } };
        // A model may hand back an input's own memory, or the same memory for two outputs.
        let mut others = inputs.iter().map(|(_, input)| input).chain(earlier);
        if others.any(|other| other.bytes().as_ptr_range().contains(&start.cast_const())) {
            let bytes = output.bytes();
            let mut words = vec![0u64; bytes.len().div_ceil(8)];
            bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
            output.data = Data::Copied(words);
        }
        Ok(output)
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}, {:?})", self.dtype, self.shape)
    }
}

/// A value of the engine's.
pub(super) struct Value {
    pub raw: *mut OrtValue,
    runtime: Runtime,
}

impl Value {
    /// # Safety
    ///
    /// `raw` is null, or a value that nothing else releases.
    pub unsafe fn new(raw: *mut OrtValue, runtime: Runtime) -> Self {
        Self { raw, runtime }
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        // SAFETY: promised to `new`.
        unsafe { (self.runtime.api.ReleaseValue)(self.raw) }
    }
}
