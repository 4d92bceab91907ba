"""LayerNorm and RMSNorm on the host: call, problem, plan and launch."""
