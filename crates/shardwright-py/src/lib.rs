use pyo3::{create_exception, exceptions::PyException, prelude::*};
create_exception!(shardwright, ShardwrightError, PyException);
create_exception!(shardwright, PlanError, ShardwrightError);
create_exception!(shardwright, BatchError, ShardwrightError);
create_exception!(shardwright, ReshardError, ShardwrightError);

#[pymodule]
mod _core {
    #[pymodule_export]
    use super::{BatchError, PlanError, ReshardError, ShardwrightError};
}
