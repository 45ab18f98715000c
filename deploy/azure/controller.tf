# The daemon's own machine, if `controller_ssh_keys` is set. See docs/deployment.md.

locals {
  machines = length(var.controller_ssh_keys) > 0 ? 1 : 0
  admin    = "spot"
}

# Not the jobs' container, which any job can read and write. It is there with or without the
# machine, so that removing the machine never removes secrets_key.
resource "azurerm_storage_container" "controller" {
  name                  = "controller"
  storage_account_id    = azurerm_storage_account.main.id
  container_access_type = "private"
}

data "azurerm_client_config" "you" {}

# Owning a subscription gives no right to the blobs in it.
resource "azurerm_role_assignment" "controller_bucket" {
  for_each = local.machines == 0 ? {} : {
    identity = azurerm_user_assigned_identity.controller.principal_id
    you      = data.azurerm_client_config.you.object_id
  }
  principal_id         = each.value
  scope                = azurerm_storage_container.controller.id
  role_definition_name = "Storage Blob Data Contributor"
}

# A group of its own, because any job can delete any machine in the other.
resource "azurerm_resource_group" "controller" {
  count    = local.machines
  name     = "${local.prefix}_controller"
  location = var.regions[0]

  lifecycle {
    precondition {
      condition     = length(var.controller_ssh_from) > 0
      error_message = "Set controller_ssh_from to the addresses that your team connects from."
    }
  }
}

resource "azurerm_virtual_network" "controller" {
  count               = local.machines
  name                = "controller"
  resource_group_name = azurerm_resource_group.controller[0].name
  location            = var.regions[0]
  address_space       = ["10.85.0.0/24"]
}

resource "azurerm_subnet" "controller" {
  count                = local.machines
  name                 = "controller"
  resource_group_name  = azurerm_resource_group.controller[0].name
  virtual_network_name = azurerm_virtual_network.controller[0].name
  address_prefixes     = azurerm_virtual_network.controller[0].address_space
}

resource "azurerm_network_security_group" "controller" {
  count               = local.machines
  name                = "controller"
  resource_group_name = azurerm_resource_group.controller[0].name
  location            = var.regions[0]

  security_rule {
    name                       = "ssh"
    priority                   = 1000
    direction                  = "Inbound"
    access                     = "Allow"
    protocol                   = "Tcp"
    source_address_prefixes    = var.controller_ssh_from
    source_port_range          = "*"
    destination_address_prefix = "*"
    destination_port_range     = "22"
  }

  # To all, because machines dial from public addresses that nobody knows beforehand.
  dynamic "security_rule" {
    for_each = var.gateway ? ["8471"] : []
    content {
      name                       = "gateway"
      priority                   = 1010
      direction                  = "Inbound"
      access                     = "Allow"
      protocol                   = "Tcp"
      source_address_prefix      = "*"
      source_port_range          = "*"
      destination_address_prefix = "*"
      destination_port_range     = security_rule.value
    }
  }
}

resource "azurerm_subnet_network_security_group_association" "controller" {
  count                     = local.machines
  subnet_id                 = azurerm_subnet.controller[0].id
  network_security_group_id = azurerm_network_security_group.controller[0].id
}

resource "azurerm_public_ip" "controller" {
  count               = local.machines
  name                = "controller"
  resource_group_name = azurerm_resource_group.controller[0].name
  location            = var.regions[0]
  allocation_method   = "Static"
  sku                 = "Standard"
}

resource "azurerm_network_interface" "controller" {
  count               = local.machines
  name                = "controller"
  resource_group_name = azurerm_resource_group.controller[0].name
  location            = var.regions[0]

  ip_configuration {
    name                          = "main"
    subnet_id                     = azurerm_subnet.controller[0].id
    private_ip_address_allocation = "Dynamic"
    public_ip_address_id          = azurerm_public_ip.controller[0].id
  }
}

resource "azurerm_linux_virtual_machine" "controller" {
  count                 = local.machines
  name                  = "controller"
  resource_group_name   = azurerm_resource_group.controller[0].name
  location              = var.regions[0]
  size                  = var.controller_size
  admin_username        = local.admin
  network_interface_ids = [azurerm_network_interface.controller[0].id]

  dynamic "admin_ssh_key" {
    for_each = var.controller_ssh_keys
    content {
      username   = local.admin
      public_key = admin_ssh_key.value
    }
  }

  identity {
    type         = "UserAssigned"
    identity_ids = [azurerm_user_assigned_identity.controller.id]
  }

  os_disk {
    caching              = "ReadWrite"
    storage_account_type = "StandardSSD_LRS"
    disk_size_gb         = 64
  }

  source_image_reference {
    publisher = "Canonical"
    offer     = "ubuntu-24_04-lts"
    sku       = "server"
    version   = "latest"
  }

  boot_diagnostics {}

  custom_data = base64encode(templatefile("${path.module}/../controller/boot.sh", {
    bucket = "az://${azurerm_storage_container.controller.name}"
    environment = join("\n", [
      "AZURE_CLIENT_ID=${azurerm_user_assigned_identity.controller.client_id}",
      "AZURE_STORAGE_ACCOUNT_NAME=${azurerm_storage_account.main.name}",
    ])
    config = join("", [local.config, var.gateway ? yamlencode({ gateway = { address = "${azurerm_public_ip.controller[0].ip_address}:8471" } }) : ""])
  }))
}

output "controller_bucket" {
  description = "Where the controller's machine finds its release and settings, and keeps its secrets."
  value       = "${azurerm_storage_account.main.primary_blob_endpoint}${azurerm_storage_container.controller.name}"
}

output "controller_login" {
  description = "What to give ssh, to reach the controller's machine."
  value       = one([for address in azurerm_public_ip.controller : "${local.admin}@${address.ip_address}"])
}
