# The scripts, examples and manual of every kind of installation, below the folder ${share}.
install(DIRECTORY data examples DESTINATION ${share}/lockstep USE_SOURCE_PERMISSIONS
  REGEX "/(__pycache__|build)$" EXCLUDE)
install(PROGRAMS slurm/train.sbatch slurm/pack.sbatch DESTINATION ${share}/lockstep/slurm)
install(PROGRAMS packaging/smoke-test DESTINATION ${share}/lockstep)
install(FILES README.md CHANGELOG.md CONTRIBUTING.md DESTINATION ${share}/doc/lockstep)
install(DIRECTORY docs DESTINATION ${share}/doc/lockstep)
