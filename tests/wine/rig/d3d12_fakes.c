/* Fakes of what only Windows has, included by d3d12_entry.c. As on Windows, the debug layer and DRED
 * reach a device only if they were switched on before it was made.
 *
 *   RIG_AGILITY        if set, the Agility SDK gives a device factory
 *   RIG_D3D12_LAYER    if set, the debug layer counts as installed
 *   RIG_D3D12_MESSAGE  an error that the layer puts in the info queue of each device
 *   RIG_REMOVALS       a file; a device is removed once it has grown since the device was made */
#include <d3d12sdklayers.h>
#include "fakes.h"

static BOOL layer_on, breadcrumbs_on, faults_on, device_has_layer, device_has_breadcrumbs, device_has_faults;
static BOOL factory_breadcrumbs, factory_faults;
static char message[MAX_PATH];
static DWORD removals_at_creation;
static ID3D12DeviceVtbl real_device;

static DWORD removals(void)
{
    WIN32_FILE_ATTRIBUTE_DATA file;
    char path[MAX_PATH];
    return setting("RIG_REMOVALS", path) && GetFileAttributesExA(path, GetFileExInfoStandard, &file)
            ? file.nFileSizeLow : 0;
}

static HRESULT WINAPI removed_reason(void *self)
{
    return removals() > removals_at_creation ? DXGI_ERROR_DEVICE_HUNG : S_OK;
}

static void WINAPI enable_layer(void *self) { layer_on = TRUE; }
static void WINAPI set_breadcrumbs(void *self, int value) { breadcrumbs_on = value == D3D12_DRED_ENABLEMENT_FORCED_ON; }
static void WINAPI set_faults(void *self, int value) { faults_on = value == D3D12_DRED_ENABLEMENT_FORCED_ON; }
static UINT64 WINAPI count_messages(void *self) { return message[0] != 0; }
static void WINAPI clear_messages(void *self) { message[0] = 0; }

static HRESULT WINAPI get_message(void *self, UINT64 index, D3D12_MESSAGE *out, SIZE_T *size)
{
    SIZE_T length = strlen(message) + 1, needed = sizeof(*out) + length;

    if (index >= count_messages(self) || (out && *size < needed))
        return E_INVALIDARG;
    *size = needed;
    if (out)
        *out = (D3D12_MESSAGE){D3D12_MESSAGE_CATEGORY_EXECUTION, D3D12_MESSAGE_SEVERITY_ERROR, 921,
                strcpy((char *)(out + 1), message), length};
    return out ? S_OK : S_FALSE;
}

static HRESULT WINAPI get_breadcrumbs(void *self, D3D12_DRED_AUTO_BREADCRUMBS_OUTPUT *out)
{
    static const D3D12_AUTO_BREADCRUMB_OP history[] = {D3D12_AUTO_BREADCRUMB_OP_COPYBUFFERREGION,
            D3D12_AUTO_BREADCRUMB_OP_RESOURCEBARRIER, D3D12_AUTO_BREADCRUMB_OP_DISPATCH};
    static const UINT32 some = 2, all = 3;
    static const D3D12_AUTO_BREADCRUMB_NODE stuck = {.BreadcrumbCount = 3, .pLastBreadcrumbValue = &some,
            .pCommandHistory = history};
    static const D3D12_AUTO_BREADCRUMB_NODE finished = {.BreadcrumbCount = 3, .pLastBreadcrumbValue = &all,
            .pCommandHistory = history, .pNext = &stuck};

    out->pHeadAutoBreadcrumbNode = &finished;
    return device_has_breadcrumbs && removed_reason(self) ? S_OK : DXGI_ERROR_UNSUPPORTED;
}

static HRESULT WINAPI get_fault(void *self, D3D12_DRED_PAGE_FAULT_OUTPUT *out)
{
    *out = (D3D12_DRED_PAGE_FAULT_OUTPUT){.PageFaultVA = 0xBAD0000};
    return device_has_faults && removed_reason(self) ? S_OK : DXGI_ERROR_UNSUPPORTED;
}

static ID3D12DebugVtbl debug_table = {.EnableDebugLayer = (void *)enable_layer};
static ID3D12DeviceRemovedExtendedDataSettingsVtbl settings_table = {
    .SetAutoBreadcrumbsEnablement = (void *)set_breadcrumbs,
    .SetPageFaultEnablement = (void *)set_faults,
};
static ID3D12InfoQueueVtbl queue_table = {
    .GetNumStoredMessages = (void *)count_messages,
    .GetMessage = (void *)get_message,
    .ClearStoredMessages = (void *)clear_messages,
};
static ID3D12DeviceRemovedExtendedDataVtbl dred_table = {
    .GetAutoBreadcrumbsOutput = (void *)get_breadcrumbs,
    .GetPageFaultAllocationOutput = (void *)get_fault,
};

static HRESULT give(void *table, size_t size, void **out)
{
    void **object = malloc(sizeof(*object));

    complete(table, size);
    *object = table;
    *out = object;
    return S_OK;
}

static void WINAPI set_factory_breadcrumbs(void *self, int on) { factory_breadcrumbs = on == D3D12_DRED_ENABLEMENT_FORCED_ON; }
static void WINAPI set_factory_faults(void *self, int on) { factory_faults = on == D3D12_DRED_ENABLEMENT_FORCED_ON; }

static ID3D12DeviceRemovedExtendedDataSettingsVtbl factory_settings_table = {
    .SetAutoBreadcrumbsEnablement = (void *)set_factory_breadcrumbs,
    .SetPageFaultEnablement = (void *)set_factory_faults,
};

static HRESULT WINAPI get_configuration(void *self, REFCLSID clsid, REFIID iid, void **out)
{
    static const GUID dred = {0x4a75bbc4, 0x9ff4, 0x4ad8, {0x9f, 0x18, 0xab, 0xae, 0x84, 0xdc, 0x5f, 0xf2}};

    if (!IsEqualGUID(clsid, &dred) || !IsEqualGUID(iid, &IID_ID3D12DeviceRemovedExtendedDataSettings))
        return E_NOINTERFACE;
    return give(&factory_settings_table, sizeof(factory_settings_table), out);
}

static HRESULT WINAPI query_device(ID3D12Device *self, REFIID iid, void **out)
{
    if (device_has_layer && IsEqualGUID(iid, &IID_ID3D12InfoQueue))
        return give(&queue_table, sizeof(queue_table), out);
    if (IsEqualGUID(iid, &IID_ID3D12DeviceRemovedExtendedData))
        return give(&dred_table, sizeof(dred_table), out);
    return real_device.QueryInterface(self, iid, out);
}

/* WebGPU asks for a handle to its fence, which vkd3d cannot share. Nothing ever opens it. */
static HRESULT WINAPI share_handle(void *self, void *object, void *security, DWORD access, void *name, HANDLE *out)
{
    return (*out = CreateEventA(NULL, FALSE, FALSE, NULL)) ? S_OK : E_FAIL;
}

static HRESULT WINAPI create_resource(ID3D12Device *self, const D3D12_HEAP_PROPERTIES *heap, D3D12_HEAP_FLAGS flags,
        const D3D12_RESOURCE_DESC *desc, D3D12_RESOURCE_STATES state, const D3D12_CLEAR_VALUE *clear, REFIID iid, void **out)
{
    char name[MAX_PATH];
    union { LUID parts; UINT64 whole; } luid;

    real_device.GetAdapterLuid(self, &luid.parts);
    HANDLE mark = CreateEventA(NULL, FALSE, FALSE, use_of(luid.whole, name));
    if (GetLastError() == ERROR_ALREADY_EXISTS)
        CloseHandle(mark);
    return real_device.CreateCommittedResource(self, heap, flags, desc, state, clear, iid, out);
}

/* vkd3d recognises its own objects by their table's address, so the table is changed in place. */
static void add_fakes(ID3D12Device *device)
{
    ID3D12DeviceVtbl *table = (void *)device->lpVtbl;
    DWORD protection;

    removals_at_creation = removals();
    device_has_layer = layer_on;
    device_has_breadcrumbs = breadcrumbs_on;
    device_has_faults = faults_on;
    setting("RIG_D3D12_MESSAGE", message);
    if (real_device.QueryInterface)
        return;
    real_device = *table;
    VirtualProtect(table, sizeof(*table), PAGE_READWRITE, &protection);
    table->QueryInterface = query_device;
    table->CreateCommittedResource = create_resource;
    table->CreateSharedHandle = (void *)share_handle;
    table->GetDeviceRemovedReason = (void *)removed_reason;
}

HRESULT WINAPI D3D12GetDebugInterface(REFIID iid, void **out)
{
    char value[MAX_PATH];

    if (IsEqualGUID(iid, &IID_ID3D12DeviceRemovedExtendedDataSettings)) /* part of Windows itself */
        return give(&settings_table, sizeof(settings_table), out);
    if (IsEqualGUID(iid, &IID_ID3D12Debug) && setting("RIG_D3D12_LAYER", value))
        return give(&debug_table, sizeof(debug_table), out);
    return DXGI_ERROR_SDK_COMPONENT_MISSING;
}
