use ripstop::{Access, Endpoint, Region};

fn keep_the_vector(endpoint: &Endpoint, memory: Vec<u8>) -> u8 {
    let _region = endpoint.expose(memory, Access::ReadWrite);
    memory[0]
}

fn view_as_a_slice(region: &Region) -> &[u8] {
    region
}

fn index(region: &Region) -> u8 {
    region[0]
}

fn main() {}
