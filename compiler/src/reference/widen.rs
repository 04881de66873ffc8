//! A graph one precision higher.

use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Core, Kind, Loop, Type};
use crate::scalar::Func;

fn wider(dtype: DType) -> DType {
    if dtype == DType::F32 { DType::F64 } else { dtype.computed_as() }
}

/// The same computation on the same sources, with halves in `F32` and `F32` in `F64`.
pub fn widen(core: &Core) -> Result<Core> {
    widen_with(core, |ty| ty.clone())
}

fn wider_type(ty: &Type) -> Type {
    Type { dtype: wider(ty.dtype), shape: ty.shape.clone() }
}

/// `given` is the type in which a source arrives: a loop's body gets values that are wide already.
fn widen_with(core: &Core, given: fn(&Type) -> Type) -> Result<Core> {
    let mut wide = core.transform(|new, node, args| {
        let cast = |new: &mut Core, id, dtype| {
            let same = new[id].ty.dtype == dtype;
            if same { Ok(id) } else { new.add(Kind::Map(Func::Cast(dtype)), &[id], node.origin) }
        };
        let computed = match node.kind {
            Kind::Map(Func::Cast(_)) => args[0],
            Kind::Map(Func::Bitcast(_)) => {
                let original = cast(new, args[0], core[node.args[0]].ty.dtype)?;
                new.add(node.kind.clone(), &[original], node.origin)?
            }
            Kind::Fill(value, ref shape) => {
                new.add(Kind::Fill(value.cast(wider(value.dtype())), shape.clone()), &[], node.origin)?
            }
            Kind::Source(id, ref ty) => new.add(Kind::Source(id, given(ty)), &[], node.origin)?,
            // The user's kernel has only the precision that it was written in.
            Kind::Custom(_) => {
                let originals = args.iter().zip(&node.args).map(|(&arg, &old)| cast(new, arg, core[old].ty.dtype));
                let originals = originals.collect::<Result<Vec<_>>>()?;
                new.add(node.kind.clone(), &originals, node.origin)?
            }
            // Its logits are wide already, and its sums are as wide as they.
            Kind::Attention(_) => {
                let values = cast(new, args[1], new[args[0]].ty.dtype)?;
                new.add(node.kind.clone(), &[&[args[0], values], &args[2..]].concat(), node.origin)?
            }
            Kind::TupleElement(position, _) => new.builder(node.origin).element(args[0], position)?,
            Kind::Matmul(_) => new.builder(node.origin).matmul(args[0], args[1])?,
            Kind::Loop(ref it) => {
                let it = Loop { body: widen_with(&it.body, wider_type)?, ..Loop::clone(it) };
                new.add(Kind::Loop(it.into()), args, node.origin)?
            }
            _ => new.add(node.kind.clone(), args, node.origin)?,
        };
        cast(new, computed, wider(node.ty.dtype))
    })?;
    wide.interface.sources.iter_mut().for_each(|source| source.ty = given(&source.ty));
    Ok(wide)
}
