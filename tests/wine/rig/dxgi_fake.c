/* A fake dxgi.dll that lists the GPUs of RIG_GPUS (see fakes.h). Without that setting, it forwards to Wine's own.
 * The work is done by the same software GPU either way: d3d12.dll takes only the LUID from a DXGI adapter.
 * The method tables come from MinGW's headers, so they check the slot numbers in engine/windows. */
#define INITGUID
#include <dxgi1_6.h>
#include "fakes.h"

struct adapter { IDXGIAdapter3Vtbl *table; struct gpu gpu; };
struct factory { IDXGIFactory6Vtbl *table; struct machine machine; };

static HRESULT WINAPI any_interface(void *self, REFIID iid, void **out)
{
    *out = self;
    return S_OK;
}

static HRESULT WINAPI get_desc1(struct adapter *self, DXGI_ADAPTER_DESC1 *desc)
{
    *desc = (DXGI_ADAPTER_DESC1){
        .VendorId = self->gpu.vendor,
        .DeviceId = self->gpu.device,
        .DedicatedVideoMemory = (SIZE_T)self->gpu.megabytes << 20,
        .SharedSystemMemory = (SIZE_T)8 << 30,
        .AdapterLuid = {(DWORD)self->gpu.luid, (LONG)(self->gpu.luid >> 32)},
        .Flags = self->gpu.software ? DXGI_ADAPTER_FLAG_SOFTWARE : 0,
    };
    MultiByteToWideChar(CP_UTF8, 0, self->gpu.name, -1, desc->Description, 128);
    return S_OK;
}

static HRESULT WINAPI get_desc(struct adapter *self, DXGI_ADAPTER_DESC *desc)
{
    DXGI_ADAPTER_DESC1 longer;
    get_desc1(self, &longer);
    memcpy(desc, &longer, sizeof(*desc));
    return S_OK;
}

static HRESULT WINAPI check_support(struct adapter *self, REFIID iid, LARGE_INTEGER *version)
{
    version->QuadPart = self->gpu.driver;
    return IsEqualGUID(iid, &IID_IDXGIDevice) ? S_OK : DXGI_ERROR_UNSUPPORTED;
}

static int megabytes(const char *name)
{
    char value[MAX_PATH];
    return setting(name, value) ? atoi(value) : 0;
}

static int leaked;

/* This process holds memory only on a GPU that it uses.
 * RIG_TAKEN is what other processes hold, and RIG_LEAK what this one gains with each query.
 * Each query is noted in the file RIG_QUERIES, so that a test can see which GPU was disturbed. */
static HRESULT WINAPI query_memory(struct adapter *self, UINT node, DXGI_MEMORY_SEGMENT_GROUP group,
        DXGI_QUERY_VIDEO_MEMORY_INFO *info)
{
    char path[MAX_PATH];
    FILE *file;
    BOOL is_used = CloseHandle(OpenEventA(SYNCHRONIZE, FALSE, use_of(self->gpu.luid, path)));

    if (setting("RIG_QUERIES", path) && (file = fopen(path, "a")))
    {
        fprintf(file, "%s\n", self->gpu.name);
        fclose(file);
    }
    *info = (DXGI_QUERY_VIDEO_MEMORY_INFO){
        .Budget = (UINT64)(group ? 8192 : self->gpu.megabytes - megabytes("RIG_TAKEN")) << 20,
        .CurrentUsage = (UINT64)(!is_used ? 0 : group ? 4 : 60 + (leaked += megabytes("RIG_LEAK"))) << 20,
    };
    return S_OK;
}

static HRESULT WINAPI no_outputs(void *self) { return DXGI_ERROR_NOT_FOUND; }

static IDXGIAdapter3Vtbl adapter_table = {
    .QueryInterface = (void *)any_interface,
    .EnumOutputs = (void *)no_outputs,
    .GetDesc = (void *)get_desc,
    .GetDesc1 = (void *)get_desc1,
    .CheckInterfaceSupport = (void *)check_support,
    .QueryVideoMemoryInfo = (void *)query_memory,
};

static HRESULT WINAPI open_adapter(struct factory *self, UINT index, struct adapter **out)
{
    *out = NULL;
    if (index >= self->machine.count)
        return DXGI_ERROR_NOT_FOUND;
    *out = malloc(sizeof(**out));
    **out = (struct adapter){&adapter_table, self->machine.gpus[index]};
    return S_OK;
}

/* As on a hybrid laptop, the plain order begins with the integrated GPUs, which drive the display. */
static HRESULT WINAPI enum_adapters(struct factory *self, UINT index, struct adapter **out)
{
    for (int integrated = 1; integrated >= 0; integrated--)
        for (int at = 0; at < self->machine.count; at++)
            if ((self->machine.gpus[at].integrated == 1) == integrated && !index--)
                return open_adapter(self, at, out);
    return open_adapter(self, self->machine.count, out);
}

static HRESULT WINAPI enum_by_preference(struct factory *self, UINT index, int preference, REFIID iid, void *out)
{
    return (preference == DXGI_GPU_PREFERENCE_HIGH_PERFORMANCE ? open_adapter : enum_adapters)(self, index, out);
}

static HRESULT WINAPI enum_by_luid(struct factory *self, UINT64 luid, REFIID iid, void *out)
{
    UINT index = 0;
    while (index < self->machine.count && self->machine.gpus[index].luid != luid)
        index++;
    return open_adapter(self, index, out);
}

static BOOL WINAPI is_current(struct factory *self)
{
    struct machine now;
    read_machine(&now);
    return !memcmp(&now, &self->machine, sizeof(now));
}

static IDXGIFactory6Vtbl factory_table = {
    .QueryInterface = (void *)any_interface,
    .EnumAdapters = (void *)enum_adapters,
    .EnumAdapters1 = (void *)enum_adapters,
    .EnumAdapterByGpuPreference = (void *)enum_by_preference,
    .EnumAdapterByLuid = (void *)enum_by_luid,
    .IsCurrent = (void *)is_current,
};

HRESULT WINAPI CreateDXGIFactory1(REFIID iid, void **out)
{
    struct factory *factory = malloc(sizeof(*factory));

    if (!read_machine(&factory->machine))
    {
        HRESULT (WINAPI *create)(REFIID, void **) =
                (void *)GetProcAddress(LoadLibraryA("dxgi_wine.dll"), "CreateDXGIFactory1");
        free(factory);
        return create(iid, out);
    }
    complete(&adapter_table, sizeof(adapter_table));
    complete(&factory_table, sizeof(factory_table));
    factory->table = &factory_table;
    *out = factory;
    return S_OK;
}

HRESULT WINAPI CreateDXGIFactory(REFIID iid, void **out) { return CreateDXGIFactory1(iid, out); }
HRESULT WINAPI CreateDXGIFactory2(UINT flags, REFIID iid, void **out) { return CreateDXGIFactory1(iid, out); }
