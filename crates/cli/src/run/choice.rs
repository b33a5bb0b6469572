//! An MPI's variables as one choice: what the user has chosen is completed so that it works on ripstop, or else
//! is left exactly as it is.

use ripstop_runtime::settings;

use super::given::Given;
use super::installation::Family;
use super::{HANG_REPORT, providers};

/// Open MPI's lists of libfabric providers. Each has three names.
const INCLUDE: [&str; 3] = [
    "OMPI_MCA_opal_common_ofi_provider_include",
    "OMPI_MCA_mtl_ofi_provider_include",
    "OMPI_MCA_btl_ofi_provider_include",
];
const EXCLUDE: [&str; 3] = [
    "OMPI_MCA_opal_common_ofi_provider_exclude",
    "OMPI_MCA_mtl_ofi_provider_exclude",
    "OMPI_MCA_btl_ofi_provider_exclude",
];

const NETMOD: [&str; 3] = ["MPIR_CVAR_CH4_NETMOD", "MPIR_PARAM_CH4_NETMOD", "MPICH_CH4_NETMOD"];
const NOLOCAL: [&str; 4] = ["MPIR_CVAR_NOLOCAL", "MPIR_CVAR_NO_LOCAL", "MPICH_NOLOCAL", "MPICH_NO_LOCAL"];

/// A variable that an MPI will be given.
pub struct MpiVariable {
    pub name: &'static str,
    pub value: String,
    pub is_users: bool,
}

/// Why a job does not use ripstop.
pub enum Unused {
    /// The user has asked for something else.
    Chosen(String),
    /// It depends on which MPI the program turns out to have, so only the job's end can tell.
    Likely(String),
}

impl Unused {
    pub fn by_choice(self) -> Option<String> {
        if let Unused::Chosen(reason) = self { Some(reason) } else { None }
    }
}

pub struct Choice {
    pub variables: Vec<MpiVariable>,
    /// The user's own values, completed or only copied from a file. They stay the user's.
    pub amended: Vec<(&'static str, String)>,
    /// Not if the user has named a provider that only another libfabric has.
    pub preload: bool,
    pub unused: Option<Unused>,
}

impl Choice {
    pub fn new(given: &Given) -> Self {
        let mut choice = Choice { variables: Vec::new(), amended: Vec::new(), preload: true, unused: None };
        if let Some(setting) = foreign_provider(given) {
            let reason = format!("{setting} leaves none of its providers");
            return Choice { preload: false, unused: Some(Unused::Chosen(reason)), ..choice };
        }
        // Under this setting all traffic is to be ours, even between the ranks of one host.
        let exclusive = given.first(&["RIPSTOP_TRANSPORTS"]).is_some();
        let lacking = given.installation.as_ref().filter(|it| it.lacks_libfabric()).map(|it| it.family);
        for family in [Family::OpenMpi, Family::Mpich, Family::Intel] {
            let unused = match obstacle(given, family) {
                Some(reason) if given.family == Some(family) => Some(Unused::Chosen(reason)),
                _ if lacking == Some(family) => {
                    Some(Unused::Likely("its MPI was built without libfabric".into()))
                }
                reason => reason.map(Unused::Likely),
            };
            match (family, &unused) {
                (Family::OpenMpi, None) => choice.open_mpi(given, exclusive),
                (Family::OpenMpi, Some(_)) => choice.keep_open_mpi_off(given),
                (Family::Mpich, None) => choice.mpich(given, exclusive),
                (Family::Intel, None) => choice.intel(given, exclusive),
                (_, Some(_)) => {}
            }
            if given.family.is_none_or(|known| known == family) {
                choice.unused = choice.unused.or(unused);
            }
        }
        choice
    }

    /// Sets the first name, unless the user has set any of them.
    fn default(&mut self, given: &Given, names: &[&'static str], ours: &str) {
        let users = given.first(names);
        let (name, value) = users.unwrap_or((names[0], ours));
        self.variables.push(MpiVariable { name, value: value.into(), is_users: users.is_some() });
    }

    /// Each value still works if a script that we cannot see into changes one of the others: `ob1` can then
    /// take over from `cm`, and send through the BTL.
    fn open_mpi(&mut self, given: &Given, exclusive: bool) {
        // That leaves `cm`, which outranks `ob1`. Of a list without the `^`, Open MPI would try only the first.
        self.default(given, &["OMPI_MCA_pml"], "^ucx,yalla,ubcl");
        self.default(given, &["OMPI_MCA_mtl"], "ofi");
        self.default(given, &["OMPI_MCA_btl"], "self,ofi");
        self.default(given, &["OMPI_MCA_btl_ofi_mode"], "2");
        self.default(given, &["OMPI_MCA_osc"], "^ucx,portals4");
        // Its own default rules out our aliases.
        self.default(given, &[INCLUDE, EXCLUDE].concat(), "ripstop,tcp,shm,sockets,net,udp,verbs");
        if exclusive {
            self.default(given, &["OMPI_MCA_coll"], "^sm,xhc,ucc,hcoll");
        }
        // The BTL, which windows need, refuses any provider with this layer.
        if let Some((name, list)) = given.first(&INCLUDE).filter(|(_, list)| list.contains("ofi_rxm"))
            && !list.contains("ripstop")
        {
            self.amended.push((name, format!("{list},ripstop")));
        }
        // The library keeps to the network that these name. They exclude each other, so one is enough.
        let networks = ["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_btl_tcp_if_exclude"];
        if networks.iter().all(|name| given.get(name).is_none() || given.only_in_a_file(name).is_some()) {
            let filed = networks.into_iter().find_map(|name| Some((name, given.only_in_a_file(name)?)));
            let copy = |(name, value): (_, &str)| MpiVariable {
                name,
                value: value.replace(' ', ""),
                is_users: false,
            };
            self.variables.extend(filed.map(copy));
        }
    }

    /// The library stays loaded, for the program's other uses of libfabric. Open MPI would take it for a fast
    /// network's, unless our name is added to those that it passes over anyway.
    fn keep_open_mpi_off(&mut self, given: &Given) {
        self.default(
            given,
            &[EXCLUDE, INCLUDE].concat(),
            "shm,sockets,tcp,udp,rstream,usnic,net,ripstop,verbs",
        );
    }

    fn mpich(&mut self, given: &Given, exclusive: bool) {
        self.default(given, &NETMOD, "ofi");
        if exclusive {
            self.default(given, &NOLOCAL, "1");
        }
    }

    fn intel(&mut self, given: &Given, exclusive: bool) {
        let wants_report = given.get("RIPSTOP_SUMMARY").is_some_and(settings::is_on)
            || given.first(&[HANG_REPORT]).is_some();
        // Left to itself it uses libfabric only for several hosts, and is quicker on one without it.
        if exclusive || wants_report || given.first(&["I_MPI_FABRICS"]).is_some() {
            self.default(given, &["I_MPI_FABRICS"], if exclusive { "ofi" } else { "shm:ofi" });
        } else if given.family == Some(Family::Intel) {
            self.unused = Some(Unused::Likely(
                "within one host Intel MPI keeps to its own shared memory, unless RIPSTOP_TRANSPORTS is set"
                    .into(),
            ));
        }
        // Of a provider that it does not know, it asks for an acknowledgement of every send.
        self.default(given, &["I_MPI_OFI_PROVIDER", "FI_PROVIDER"], "tcp");
        if exclusive {
            self.default(given, &["I_MPI_COLL_INTRANODE"], "pt2pt");
        }
    }
}

/// The setting by which the user has turned an MPI away from libfabric.
fn obstacle(given: &Given, family: Family) -> Option<String> {
    let setting = |names: &[&'static str], obstructs: &dyn Fn(&str) -> bool| {
        let (name, value) = given.first(names).filter(|(_, value)| obstructs(&value.to_ascii_lowercase()))?;
        Some(format!("{name}={value}"))
    };
    let other_path = match family {
        Family::OpenMpi => {
            let is_on = |value: &str| !["0", "f", "false", "no", "n", "disabled"].contains(&value);
            if setting(&["OMPI_MCA_mpi_ft_enable"], &is_on).is_some() {
                return Some("Open MPI's fault tolerance (ULFM) does not work over libfabric".into());
            }
            let asks_for_btl =
                given.get("OMPI_MCA_btl").is_some_and(|it| !it.starts_with('^') && admits(it, "ofi"));
            if asks_for_btl && given.get("OMPI_MCA_pml").is_none_or(|list| admits(list, "ob1")) {
                return None;
            }
            setting(&["OMPI_MCA_pml"], &|list| !admits(list, "cm"))
                .or_else(|| setting(&["OMPI_MCA_mtl"], &|list| !admits(list, "ofi")))
        }
        Family::Mpich => setting(&NETMOD, &|netmod| netmod != "ofi"),
        Family::Intel => setting(&["I_MPI_FABRICS"], &|fabrics| fabrics == "shm"),
    };
    other_path.map(|setting| format!("{setting} turns the MPI away from libfabric"))
}

/// Whether a list of Open MPI's components, such as `self,tcp` or `^ucx`, lets one be used.
fn admits(list: &str, component: &str) -> bool {
    let listed = list.trim_start_matches('^').split(',').any(|name| name.trim() == component);
    list.is_empty() || listed != list.starts_with('^')
}

/// The setting, if any, that asks for a provider which the library cannot stand in for.
fn foreign_provider(given: &Given) -> Option<String> {
    let of = |family, names: &[&'static str]| {
        given.first(names).filter(|_| given.family.is_none_or(|it| it == family))
    };
    let filter = of(Family::Intel, &["I_MPI_OFI_PROVIDER"])
        .or(of(Family::Mpich, &["MPIR_CVAR_OFI_USE_PROVIDER"]))
        .or(given.first(&["FI_PROVIDER"]));
    let list = of(Family::OpenMpi, &[INCLUDE, EXCLUDE].concat());
    filter.or(list)?;

    let mut left = providers::listed(filter.map_or("", |(_, value)| value))?;
    let culprit = if left.is_empty() { filter } else { list }?;
    if let Some((name, list)) = list {
        let starts =
            |provider: &str| list.to_ascii_lowercase().split(',').any(|it| provider.starts_with(it.trim()));
        left.retain(|provider| starts(provider) == INCLUDE.contains(&name));
    }
    left.is_empty().then(|| format!("{}={}", culprit.0, culprit.1))
}
