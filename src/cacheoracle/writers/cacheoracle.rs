//! Writes a dump that cacheoracle reads. Standard library only, no `unsafe`. MIT licence.
//!
//! ```ignore
//! mod cacheoracle;
//! use cacheoracle::{DType, Writer};
//!
//! let mut writer = Writer::create("native")?;
//! writer.tokens(&ids);
//! writer.stage("cold-prefill")?;
//! let shape = [1, heads, count, dim]; // batch, head, position, dim: the live rows only
//! let strides = [0, dim as isize, (heads * dim) as isize, 1]; // in elements; this cache is [position][head][dim]
//! writer.strided("layers.0.keys", DType::BF16, &shape, &strides, 0, &keys)?;
//! writer.state("layers.0.offset", count as i64)?;
//! writer.finish()?;
//! ```
//!
//! Elements are copied as bytes and never as numbers. The files appear when `finish` succeeds.
#![allow(dead_code)]

use std::fs::{self, File};
use std::io::{BufWriter, Error, ErrorKind, Result, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

/// Room for a stage's table of tensors, at about 100 bytes each. A multiple of 8.
const HEADER_BYTES: usize = 256 * 1024;

#[allow(non_camel_case_types, clippy::upper_case_acronyms)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[rustfmt::skip]
pub enum DType { F64, F32, F16, BF16, F8_E4M3, F8_E5M2, I64, I32, I16, I8, U64, U32, U16, U8, BOOL }

impl DType {
    pub fn width(self) -> usize {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F8_E4M3 | Self::F8_E5M2 | Self::I8 | Self::U8 | Self::BOOL => 1,
        }
    }
}

/// What a buffer may be made of: a type as wide as the dtype (`u16` for bfloat16), or little-endian bytes.
pub trait Element: Copy {
    fn write_to(self, out: &mut impl Write) -> Result<()>;
}

macro_rules! elements {
    ($($name:ty)*) => {$(
        impl Element for $name {
            fn write_to(self, out: &mut impl Write) -> Result<()> {
                out.write_all(&self.to_le_bytes())
            }
        }
    )*};
}
elements!(u8 u16 u32 u64 i8 i16 i32 i64 f32 f64);

struct Stage {
    name: String,
    file: BufWriter<File>,
    header: String,
    state: Vec<String>,
    data_bytes: usize,
}

pub struct Writer {
    folder: PathBuf,
    run_id: String,
    tokens: Option<String>,
    stages: Vec<Stage>,
    drafts: Vec<String>,
}

impl Writer {
    /// Starts a dump in `folder`, which is made if need be.
    pub fn create(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref().to_path_buf();
        if folder.join("manifest.json").exists() {
            return invalid(format!("{} holds an oracle: choose another folder", folder.display()));
        }
        fs::create_dir_all(&folder)?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let run_id = format!("{:x}-{:x}", now.as_nanos(), std::process::id());
        Ok(Self { folder, run_id, tokens: None, stages: Vec::new(), drafts: Vec::new() })
    }

    /// Records the prompt that the engine really ran.
    pub fn tokens(&mut self, ids: &[u32]) {
        self.tokens = Some(format!("{ids:?}\n"));
    }

    /// Starts a stage: cold-prefill, verify, cold, warm or reopen. What follows belongs to it.
    pub fn stage(&mut self, name: &str) -> Result<()> {
        check_name(name)?;
        if self.stages.iter().any(|stage| stage.name == name) {
            return invalid(format!("the stage {name} was started twice"));
        }
        let mut file = BufWriter::new(self.draft(&format!("{name}.safetensors"))?);
        file.seek(SeekFrom::Start(8 + HEADER_BYTES as u64))?;
        let header = format!(r#"{{"__metadata__":{{"stage":"{name}","run_id":"{}"}}"#, self.run_id);
        self.stages.push(Stage { name: name.into(), file, header, state: Vec::new(), data_bytes: 0 });
        Ok(())
    }

    /// Writes a row-major tensor that fills its buffer.
    pub fn tensor<T: Element>(&mut self, name: &str, dtype: DType, shape: &[usize], buffer: &[T]) -> Result<()> {
        let (needed, held) = (byte_count(name, dtype, shape)?, std::mem::size_of_val(buffer));
        if needed != held {
            return invalid(format!("{name} needs {needed} bytes, but its buffer has {held}"));
        }
        let strides: Vec<isize> = (1..=shape.len()).map(|at| shape[at..].iter().product::<usize>() as isize).collect();
        self.strided(name, dtype, shape, &strides, 0, buffer)
    }

    /// Writes the tensor whose element `[i, j, ...]` is element `first + i * strides[0] + j * strides[1] + ...` of
    /// `buffer`. Strides may be zero or negative. A view that reaches outside the buffer is an error.
    pub fn strided<T: Element>(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        strides: &[isize],
        first: usize,
        buffer: &[T],
    ) -> Result<()> {
        let (bytes, item) = (byte_count(name, dtype, shape)?, std::mem::size_of::<T>());
        if strides.len() != shape.len() {
            return invalid(format!("{name} has {} axes and {} strides", shape.len(), strides.len()));
        }
        if item != dtype.width() && item != 1 {
            return invalid(format!("{name} is {dtype:?}, but its buffer's items have {item} bytes"));
        }
        let items = dtype.width() / item;
        let held = buffer.len() / items;
        let reaches = || shape.iter().zip(strides).map(|(&size, &step)| (size as i128 - 1) * step as i128);
        let lowest = first as i128 + reaches().filter(|&reach| reach < 0).sum::<i128>();
        let highest = first as i128 + reaches().filter(|&reach| reach > 0).sum::<i128>();
        if bytes > 0 && (lowest < 0 || highest >= held as i128) {
            return invalid(format!("{name} reaches outside its buffer of {held} elements: check its shape and strides"));
        }

        let stage = self.current(name)?;
        let offsets = [stage.data_bytes, stage.data_bytes + bytes];
        stage.header += &format!(r#","{name}":{{"dtype":"{dtype:?}","shape":{shape:?},"data_offsets":{offsets:?}}}"#);
        stage.data_bytes += bytes;
        let (mut index, mut at) = (vec![0; shape.len()], first as isize);
        for _ in 0..bytes / dtype.width() {
            for part in &buffer[at as usize * items..][..items] {
                part.write_to(&mut stage.file)?;
            }
            for axis in (0..shape.len()).rev() {
                if index[axis] + 1 < shape[axis] {
                    index[axis] += 1;
                    at += strides[axis];
                    break;
                }
                at -= strides[axis] * index[axis] as isize;
                index[axis] = 0;
            }
        }
        Ok(())
    }

    /// Records an offset or a cursor, such as "layers.3.offset". Plain "offset" stands for every layer.
    pub fn state(&mut self, name: &str, value: i64) -> Result<()> {
        self.current(name)?.state.push(format!(r#""{name}": {value}"#));
        Ok(())
    }

    /// Records a flag, such as "layers.3.rotated".
    pub fn flag(&mut self, name: &str, value: bool) -> Result<()> {
        self.current(name)?.state.push(format!(r#""{name}": {value}"#));
        Ok(())
    }

    /// Puts the files in place. A writer that is dropped without this leaves nothing.
    pub fn finish(mut self) -> Result<()> {
        if self.stages.is_empty() {
            return invalid("no stage was written".into());
        }
        let mut states = Vec::new();
        for stage in &mut self.stages {
            let header = format!("{}}}", stage.header);
            if header.len() > HEADER_BYTES {
                return invalid("too many tensors: raise HEADER_BYTES".into());
            }
            stage.file.rewind()?;
            stage.file.write_all(&(HEADER_BYTES as u64).to_le_bytes())?;
            stage.file.write_all(header.as_bytes())?;
            stage.file.write_all(&vec![b' '; HEADER_BYTES - header.len()])?;
            stage.file.flush()?;
            states.push(format!(r#""{}": {{{}}}"#, stage.name, stage.state.join(", ")));
        }
        writeln!(self.draft("state.json")?, "{{{}}}", states.join(",\n "))?;
        match self.tokens.take() {
            Some(text) => self.draft("tokens.json")?.write_all(text.as_bytes())?,
            None => drop(fs::remove_file(self.folder.join("tokens.json"))),
        }
        self.drafts.iter().rev().try_for_each(|name| fs::rename(self.draft_path(name), self.folder.join(name)))
    }

    fn current(&mut self, name: &str) -> Result<&mut Stage> {
        check_name(name)?;
        self.stages.last_mut().map_or_else(|| invalid(format!("{name} belongs to no stage: call `stage` first")), Ok)
    }

    fn draft(&mut self, name: &str) -> Result<File> {
        self.drafts.push(name.into());
        File::create(self.draft_path(name))
    }

    fn draft_path(&self, name: &str) -> PathBuf {
        self.folder.join(format!(".{name}.partial"))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        for name in &self.drafts {
            let _ = fs::remove_file(self.draft_path(name));
        }
    }
}

fn invalid<T>(message: String) -> Result<T> {
    Err(Error::new(ErrorKind::InvalidInput, message))
}

/// Names go into JSON and into file names as they are, so they must need no escaping.
fn check_name(name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if plain && (1..128).contains(&name.len()) && !name.starts_with('.') {
        return Ok(());
    }
    invalid(format!("{name:?} is no name: use 1 to 127 letters, digits, '_', '-' and inner dots"))
}

fn byte_count(name: &str, dtype: DType, shape: &[usize]) -> Result<usize> {
    let bound = shape.iter().try_fold(dtype.width(), |bytes, &size| bytes.checked_mul(size.max(1)));
    match bound {
        Some(bytes) if shape.len() <= 16 && bytes as u64 <= 1 << 51 => Ok(if shape.contains(&0) { 0 } else { bytes }),
        _ => invalid(format!("{name} has the impossible shape {shape:?}")),
    }
}
