# Any Lightning logger: logger=other logger._target_=CLASS +logger.ARGUMENT=VALUE
_target_: ???  # import path of a Lightning logger class
