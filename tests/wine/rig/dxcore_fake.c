/* A fake dxcore.dll, which Wine 10 lacks. It says whether a GPU of RIG_GPUS is integrated. And it lists DXGI's
 * first GPU, for a program that gives ONNX Runtime no device_id, and the NPU that RIG_NPU names.
 * MinGW has no header for it, so the slots follow dxcore_interface.h in Microsoft's DirectX-Headers. */
#define COBJMACROS
#define INITGUID
#include <dxgi.h>
#include "fakes.h"

enum { CREATE_LIST = 3, GET_ADAPTER_BY_LUID = 4, HAS_ATTRIBUTE = 4, GET_PROPERTY = 6, SLOTS = 16 };
enum { GET_LISTED = 3, COUNT = 4, SORT = 7, HAS_PREFERENCE = 8, DESCRIPTION = 2, IS_HARDWARE = 11, IS_INTEGRATED = 12 };
struct adapter { void **table; int integrated; };

static HRESULT WINAPI get_property(struct adapter *self, UINT property, size_t size, BYTE *answer)
{
    if (property == DESCRIPTION && self->integrated == -2)
        return GetEnvironmentVariableA("RIG_NPU", (char *)answer, size) ? S_OK : E_FAIL;
    if (property == IS_HARDWARE && size == 1)
        return *answer = TRUE, S_OK;
    if (property != IS_INTEGRATED || size != 1 || self->integrated < 0)
        return E_INVALIDARG;
    *answer = self->integrated;
    return S_OK;
}

static int WINAPI one(void *self) { return 1; }

/* The rig's D3D12CreateDevice asks an adapter for its DXGI side. */
static HRESULT WINAPI as_dxgi(void *self, REFIID iid, IDXGIAdapter **out)
{
    HRESULT (WINAPI *create)(REFIID, void *) = (void *)GetProcAddress(LoadLibraryA("dxgi.dll"), "CreateDXGIFactory1");
    IDXGIFactory1 *factory;

    if (!IsEqualGUID(iid, &IID_IDXGIAdapter) || FAILED(create(&IID_IDXGIFactory1, &factory)))
        return E_NOINTERFACE;
    return IDXGIFactory1_EnumAdapters(factory, 0, out);
}

static void *adapter_table[SLOTS] = {as_dxgi, [HAS_ATTRIBUTE] = one, [GET_PROPERTY] = get_property};
static struct adapter first = {adapter_table, -1}, npu = {adapter_table, -2};
static void **list, **npus;

static int WINAPI count(void *self)
{
    char name[MAX_PATH];
    return self == &list || setting("RIG_NPU", name);
}

static HRESULT WINAPI get_listed(void *self, UINT index, REFIID iid, struct adapter **out)
{
    return *out = self == &list ? &first : &npu, S_OK;
}

static void *list_table[SLOTS] = {[GET_LISTED] = get_listed, [COUNT] = count, [SORT] = one, [HAS_PREFERENCE] = one};
static void **list = list_table, **npus = list_table;

static HRESULT WINAPI create_list(void *self, UINT count, const GUID *attributes, REFIID iid, void **out)
{
    return *out = attributes->Data1 == 0xd46140c4 ? &npus : &list, S_OK;
}

static HRESULT WINAPI get_adapter(void *self, const UINT64 *luid, REFIID iid, struct adapter **out)
{
    struct machine machine;

    read_machine(&machine);
    for (int i = 0; i < machine.count; i++)
        if (machine.gpus[i].luid == *luid)
        {
            *out = malloc(sizeof(**out));
            **out = (struct adapter){adapter_table, machine.gpus[i].integrated};
            return S_OK;
        }
    return E_INVALIDARG;
}

static void *factory_table[SLOTS] = {[CREATE_LIST] = create_list, [GET_ADAPTER_BY_LUID] = get_adapter};
static void **factory = factory_table;

__declspec(dllexport) HRESULT WINAPI DXCoreCreateAdapterFactory(REFIID iid, void **out)
{
    MEMORY_BASIC_INFORMATION caller;

    VirtualQuery(__builtin_return_address(0), &caller, sizeof(caller));
    /* Refuse DirectML, which would ask for much more than this fake has, and works without DXCore. */
    if (caller.AllocationBase == GetModuleHandleA("DirectML.dll"))
        return E_NOINTERFACE;
    complete(adapter_table, sizeof(adapter_table));
    complete(list_table, sizeof(list_table));
    complete(factory_table, sizeof(factory_table));
    *out = &factory;
    return S_OK;
}
