# SPDX-License-Identifier: Apache-2.0
apiVersion: v2
name: hostler
description: A Kubernetes operator that serves large language models on its own engine
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
