variable "subscription_id" {
  description = "The subscription that pays for the machines."
  type        = string
}

variable "name" {
  description = "The deployment's name, which prefixes every resource."
  type        = string
  default     = "prod"

  validation {
    condition     = can(regex("^[a-z][a-z0-9-]{0,29}$", var.name))
    error_message = "Use up to 30 lowercase letters, digits and hyphens, starting with a letter."
  }
}

variable "regions" {
  description = "Where machines may run, such as eastus. The bucket goes in the first, so keep it first."
  type        = list(string)

  validation {
    condition     = length(var.regions) > 0 && alltrue([for region in var.regions : can(regex("^[a-z0-9]+$", region))])
    error_message = "Name at least one region, as `az account list-locations` does: eastus, not East US."
  }
}

variable "controller_principal_ids" {
  description = "Object ids of users or service principals that may run the daemon, beside the controller identity."
  type        = set(string)
  default     = []
}

variable "data_scopes" {
  description = "Resource ids of your own storage accounts or containers that the machines may read, for file_mounts."
  type        = set(string)
  default     = []

  validation {
    condition     = alltrue([for id in var.data_scopes : can(regex("(?i)^/subscriptions/.+/storageAccounts/.+", id))])
    error_message = "Give whole resource ids, as `az storage account show --query id` prints them."
  }
}

variable "controller_ssh_keys" {
  description = "Your team's public SSH keys. With any, the template creates a machine that runs the daemon."
  type        = set(string)
  default     = []

  validation {
    condition     = alltrue([for key in var.controller_ssh_keys : can(regex("^ssh-(rsa|ed25519) ", key))])
    error_message = "Give the text of RSA or Ed25519 public keys, not their paths."
  }
}

variable "controller_ssh_from" {
  description = "Address ranges from which that machine accepts SSH, such as 203.0.113.0/24."
  type        = set(string)
  default     = []

  validation {
    condition     = alltrue([for range in var.controller_ssh_from : can(cidrnetmask(range))])
    error_message = "Give IPv4 ranges: 203.0.113.7/32 for one address."
  }
}

variable "controller_size" {
  description = "That machine's size, which must be x86."
  type        = string
  default     = "Standard_D2s_v5"
}

variable "gateway" {
  description = "Whether that machine opens port 8471 to all, for `supervisorctl ssh` and services' endpoints. See docs/shell.md."
  type        = bool
  default     = false
}
