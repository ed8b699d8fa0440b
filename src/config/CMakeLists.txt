lockstep_library(config PLAIN *.cpp DEPENDS core LINKS tomlplusplus::tomlplusplus)
