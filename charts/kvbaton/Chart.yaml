apiVersion: v2
name: kvbaton
description: A disaggregated LLM server whose streams finish with the same tokens, whatever happens to the workers
type: application
version: 0.2.0
appVersion: "0.2.0"
annotations: {artifacthub.io/license: Apache-2.0}
kubeVersion: ">=1.28.0-0"
