//! Tests of the whole product from outside: the command, and the library as C programs and MPIs use it.

mod abi;
mod command;
mod devices;
mod differential;
mod doctor;
mod hangs;
mod installed;
mod launch;
mod mpi;
mod mpi_guarantees;
mod scenarios;
mod settings;
mod support;
mod tools;
mod top;
