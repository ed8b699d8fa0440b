lockstep_library(train COLD PLAIN trackers.cpp TORCH *.cpp DEPENDS infer)
lockstep_embed(lockstep_train_plain tracking_program ${PROJECT_SOURCE_DIR}/python/lockstep/tracking.py)
