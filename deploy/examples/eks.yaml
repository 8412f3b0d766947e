# EKS with the AL2023 NVIDIA AMI, in node groups or under Karpenter. From AWS's source and docs; run, but not on EKS.

# Saves the pods' VPC addresses. The default port is also that of NVIDIA's DCGM exporter.
hostNetwork: true
port: 9401
