/* A fake dxcore.dll, which Wine 10 lacks. It answers one question: is this GPU of RIG_GPUS integrated?
 * MinGW has no header for it, so the slots follow dxcore_interface.h in Microsoft's DirectX-Headers. */
#include "fakes.h"

enum { GET_ADAPTER_BY_LUID = 4, GET_PROPERTY = 6, SLOTS = 16, IS_INTEGRATED = 12 };
struct adapter { void **table; int integrated; };

static HRESULT WINAPI get_property(struct adapter *self, UINT property, size_t size, BYTE *answer)
{
    if (property != IS_INTEGRATED || size != 1 || self->integrated < 0)
        return E_INVALIDARG;
    *answer = self->integrated;
    return S_OK;
}

static void *adapter_table[SLOTS] = {[GET_PROPERTY] = get_property};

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

static void *factory_table[SLOTS] = {[GET_ADAPTER_BY_LUID] = get_adapter};
static void **factory = factory_table;

__declspec(dllexport) HRESULT WINAPI DXCoreCreateAdapterFactory(REFIID iid, void **out)
{
    MEMORY_BASIC_INFORMATION caller;

    VirtualQuery(__builtin_return_address(0), &caller, sizeof(caller));
    /* Refuse DirectML, which would ask for much more than this fake has, and works without DXCore. */
    if (caller.AllocationBase == GetModuleHandleA("DirectML.dll"))
        return E_NOINTERFACE;
    complete(adapter_table, sizeof(adapter_table));
    complete(factory_table, sizeof(factory_table));
    *out = &factory;
    return S_OK;
}
