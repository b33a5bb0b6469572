# packaging/rpm builds this in the checkout, and defines the two macros that begin with ripstop_.

# Nothing may come to depend on our libfabric in place of the system's.
%global __provides_exclude_from ^%{_libdir}/ripstop/
# The command uses the installed library only if it equals the copy that it carries, so nothing is stripped.
%global __strip /bin/true
%global debug_package %{nil}
%global _build_id_links none

Name:     ripstop
Version:  %{ripstop_version}
Release:  1%{?dist}
Summary:  %{ripstop_summary}
License:  MIT OR Apache-2.0
Suggests: libibverbs

%description
"ripstop run" runs MPI and other libfabric programs on it, unmodified.
The library is in %{_libdir}/ripstop, and the system's libfabric is left alone.

%install
packaging/stage --portable %{buildroot}%{_prefix} %{_lib}
# Only an executable file has its dependencies found.
chmod 755 %{buildroot}%{_libdir}/ripstop/libfabric.so.1

%files
%{_bindir}/ripstop
%{_libdir}/ripstop
%{_datadir}/ripstop
%{_datadir}/bash-completion/completions/ripstop
%{_datadir}/fish/vendor_completions.d/ripstop.fish
%{_datadir}/zsh/site-functions/_ripstop
%doc %{_datadir}/doc/ripstop
%{_mandir}/man1/ripstop.1*
