variable "project" {
  description = "The project's id."
  type        = string
}

variable "name" {
  description = "The deployment's name. It must equal `name` in the daemon's configuration."
  type        = string

  validation {
    condition     = can(regex("^[a-z]([a-z0-9-]{0,12}[a-z0-9])?$", var.name))
    error_message = "Use up to 14 lower-case letters, digits and inner hyphens, starting with a letter."
  }
}

variable "regions" {
  description = "Regions to launch in. The bucket goes in the first. Add new ones at the end: a region's address range follows from its place."
  type        = list(string)

  validation {
    condition     = length(var.regions) > 0 && length(var.regions) <= 64
    error_message = "Name between 1 and 64 regions."
  }
}

variable "data_buckets" {
  description = "Names of your own buckets that the machines may read, for file_mounts."
  type        = set(string)
  default     = []

  validation {
    condition     = alltrue([for name in var.data_buckets : can(regex("^[a-z0-9][a-z0-9._-]+$", name))])
    error_message = "Give each bucket's name alone: corpus, not gs://corpus/v2."
  }
}

variable "controller" {
  description = "Whether to create a machine that runs the daemon."
  type        = bool
  default     = false
}

variable "gateway" {
  description = "Whether that machine opens port 8471 to all, for `supervisorctl ssh` and services' endpoints. See docs/shell.md."
  type        = bool
  default     = false
}

variable "controller_machine_type" {
  description = "An x86 type that takes balanced persistent disks."
  type        = string
  default     = "e2-medium"
}
