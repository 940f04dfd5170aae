apiVersion: v2
name: fedcore-site
description: One site of a fedcore federation, with its worker and its pool of GPUs
type: application
version: 0.2.0
appVersion: "0.2.0"
